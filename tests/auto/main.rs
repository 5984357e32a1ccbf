//! `Admission::auto()`, and the settings that it is made of.

mod application;
mod backend;
mod bed;
#[path = "../support/client.rs"]
mod client;
mod episodes;
mod harmless;
mod misses;
mod options;
mod overload;
mod random;
mod responses;
mod routes;
mod settings;
mod small;
#[path = "../support/mod.rs"]
mod support;
