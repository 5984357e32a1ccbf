//! Shares and waits under simulated load: seeded, on the paused clock, through the public API.

mod combined;
mod crowds;
mod incidents;
mod jobs;
mod max_min;
mod oracle;
mod rates;
mod scenarios;
mod subtenants;
#[path = "../support/mod.rs"]
mod support;
mod upstream;
mod wide;
mod workload;
