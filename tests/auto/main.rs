//! `Admission::auto()`, and the settings that it is made of.

mod backend;
mod bed;
#[path = "../support/client.rs"]
mod client;
mod misses;
mod options;
mod overload;
mod random;
mod responses;
mod settings;
#[path = "../support/mod.rs"]
mod support;
