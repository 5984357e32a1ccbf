//! Prints the effective policy in a file, with every default filled in, or what is wrong with it.
//!
//! `cargo run --features config --example check_policy -- examples/policy.toml`

use std::process::ExitCode;

use tower::BoxError;
use tower_fair_admission::Policy;

pub fn effective(file: &str) -> Result<String, BoxError> {
    Ok(toml::to_string(&Policy::load(file)?)?)
}

fn main() -> ExitCode {
    let [file] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        eprintln!("usage: check_policy FILE");
        return ExitCode::from(2);
    };
    match effective(file) {
        Ok(policy) => {
            print!("{policy}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{file}: {error}");
            ExitCode::FAILURE
        }
    }
}
