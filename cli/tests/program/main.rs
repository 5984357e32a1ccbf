//! The commands other than `gateway`.

#[path = "../../../tests/support/client.rs"]
mod client;
mod postgres;
mod proxy;
mod replay;
#[path = "../../../tests/support/postgres.rs"]
mod server;
#[path = "../../../tests/support/mod.rs"]
mod support;

use std::process::Command;

use tower_fair_admission::Policy;

const PROGRAM: &str = env!("CARGO_BIN_EXE_fair-admission");

/// The exit code, and all that the program wrote.
fn run(arguments: &[&str]) -> (i32, String) {
    let output = Command::new(PROGRAM).args(arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn the_demo_serves_quiet_tenants_only_with_fair_admission() {
    let (status, out) = run(&["demo"]);
    let served = |row: &str| {
        let cells = out.lines().find_map(|line| line.strip_prefix(row)).expect(&out);
        cells.split('%').next().unwrap().trim().parse::<u8>().unwrap()
    };
    assert!(status == 0 && served("no limit") < 10 && served("Admission::auto()") > 90, "{out}");
}

#[test]
fn check_prints_the_effective_policy_or_the_cause() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    std::fs::write(path, "\u{feff}version = 1\r\ncapacity = 3\r\n").unwrap();
    let (status, out) = run(&["check", path]);
    assert!(status == 0 && out.contains("promotion_share = "));
    assert_eq!(Policy::from_toml(&out).unwrap(), Policy::builder().capacity(3).build().unwrap());

    std::fs::write(path, "version = 1\ncapacty = 3\n").unwrap();
    let (status, out) = run(&["check", path]);
    assert!(status == 1 && [path, "capacty", "line 2"].iter().all(|it| out.contains(it)), "{out}");
}
