//! Shares and waits under simulated load: seeded, on the paused clock, through the public API.

mod oracle;
mod scenarios;
#[path = "../support/mod.rs"]
mod support;
mod workload;
