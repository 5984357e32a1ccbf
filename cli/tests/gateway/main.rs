//! The gateway before a simulated engine.

mod bad_replicas;
#[path = "../../../tests/support/client.rs"]
mod client;
mod end_to_end;
mod gateway;
#[path = "../../../tests/support/openai.rs"]
mod openai;
mod process;
mod routes;
#[path = "../../../examples/fleet/server.rs"]
mod server;
#[path = "../../../tests/support/mod.rs"]
mod support;

use openai::error_of;
