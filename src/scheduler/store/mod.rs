//! Containers that refer to their items by index, so that nothing allocates once they have grown.

mod arena;
mod heap;
mod list;
mod table;

pub(super) use arena::Arena;
pub(crate) use arena::Id;
pub(super) use heap::{Heap, Key, Positions};
pub(super) use list::{Links, List};
pub(super) use table::{NameHash, Table};
