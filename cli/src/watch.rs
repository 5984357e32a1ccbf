//! Notices that a file has changed.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

type Version = Option<(SystemTime, u64)>;

#[derive(Default)]
pub struct WatchedFile {
    path: PathBuf,
    /// The version at the last look, and the one at the last reading.
    seen: Version,
    read: Version,
}

impl WatchedFile {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    /// The path, for a caller that reads the file next.
    pub fn begin_reading(&mut self) -> &Path {
        self.read = self.version();
        &self.path
    }

    /// A change counts once two looks agree, so that a file is not read while it is being written.
    pub fn has_changed(&mut self) -> bool {
        let now = self.version();
        std::mem::replace(&mut self.seen, now) == now && now != self.read
    }

    fn version(&self) -> Version {
        self.path.metadata().and_then(|it| Ok((it.modified()?, it.len()))).ok()
    }
}
