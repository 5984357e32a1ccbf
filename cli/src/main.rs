//! The program `fair-admission`.

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    match fair_admission::Command::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
