//! `Admission::auto()`, and the settings that it is made of.

mod backend;
mod bed;
mod overload;
mod random;
#[path = "../support/mod.rs"]
mod support;
