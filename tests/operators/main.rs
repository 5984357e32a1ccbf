//! What operators use: the status service, the alert rules and the dashboard.

#[path = "../support/client.rs"]
mod client;
mod prometheus;
mod status;
#[path = "../support/mod.rs"]
mod support;
