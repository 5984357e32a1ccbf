//! Containers that refer to their items by index, so that a steady load allocates nothing.

mod arena;
mod list;
mod side_table;
mod table;
mod tournament;

pub(super) use arena::{Arena, RETAINED};
pub(crate) use arena::{Cursor, Id};
pub(super) use list::{Links, List};
pub(crate) use side_table::SideTable;
pub(super) use table::{NameHash, Table};
pub(super) use tournament::{Key, Seat, Tournament};
