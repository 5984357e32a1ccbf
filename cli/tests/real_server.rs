//! The proxy before Datasette. It loads the machine, so it is a test binary of its own, which runs alone.

#[test]
#[ignore = "needs python3 with scripts/requirements.txt"]
fn the_proxy_protects_datasette_from_one_tenants_searches() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/compare_proxies.py");
    let options = [
        "--alone",
        "--site=datasette",
        "--seconds=40",
        "--program",
        env!("CARGO_BIN_EXE_fair-admission"),
    ];
    assert!(
        std::process::Command::new("python3").arg(script).args(options).status().unwrap().success()
    );
}
