//! An application whose only rustls provider is ring.

use tower_fair_admission::fleet::Fleet;

fn main() {
    let fleet = || Fleet::new("rediss://127.0.0.1", "app");
    assert!(fleet().unwrap_err().to_string().contains("install_default"));
    // With two providers in the build, this would panic. It installs the only one.
    let _ = rustls::ClientConfig::builder();
    assert!(fleet().is_ok());
}
