//! What operators use: the status and admin services, exporters, the alert rules and the dashboard.

mod admin;
mod browser;
#[path = "../support/client.rs"]
mod client;
mod exporters;
mod prometheus;
mod saas;
mod status;
#[path = "../support/mod.rs"]
mod support;
