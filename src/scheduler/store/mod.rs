//! Containers that refer to their items by index, so that nothing allocates once they have grown.

mod arena;
mod list;
mod table;
mod tournament;

pub(super) use arena::Arena;
pub(crate) use arena::Id;
pub(super) use list::{Links, List};
pub(super) use table::{NameHash, Table};
pub(super) use tournament::{Key, Seat, Tournament};
