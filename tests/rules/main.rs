//! Each rule of admission, one step at a time, through the public API.

mod bad_input;
mod capacity;
mod charging;
mod dispatcher;
mod habits;
mod hangs;
mod layer;
mod lifecycle;
mod mistakes;
mod options;
mod order;
mod policy;
mod queueing;
mod quotas;
mod rates;
mod reconfigure;
mod revocation;
mod shards;
mod spare_slots;
mod subtenants;
#[path = "../support/mod.rs"]
mod support;
mod telemetry;
mod tenants;
mod wide;
