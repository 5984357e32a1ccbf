//! Reads the gateway's file and its policy again when either changes, or on request.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tower::BoxError;
use tower_fair_admission::Policy;

use super::config::Config;
use super::setup::Installer;

type Version = Option<(SystemTime, u64)>;

pub struct Files {
    file: PathBuf,
    /// The one that the gateway's file named when it was last read.
    policy_file: PathBuf,
    /// These are as of the last look, and the last reading.
    seen: [Version; 2],
    read: [Version; 2],
}

impl Files {
    pub fn new(file: &Path) -> Self {
        Self { file: file.into(), policy_file: PathBuf::new(), seen: [None; 2], read: [None; 2] }
    }

    pub fn read(&mut self) -> Result<(Config, Policy), BoxError> {
        self.read = self.versions();
        let config = Config::load(&self.file)?;
        self.policy_file.clone_from(&config.policy);
        self.read[1] = self.versions()[1];
        let policy = Policy::load(&config.policy);
        Ok((config, policy.map_err(|error| format!("{}: {error}", self.policy_file.display()))?))
    }

    /// A change counts once two looks agree, so that a file is not read while it is being written.
    pub fn have_changed(&mut self) -> bool {
        let now = self.versions();
        std::mem::replace(&mut self.seen, now) == now && now != self.read
    }

    /// `started_with` is the file as it was at start-up.
    pub fn reload(&mut self, installer: &mut Installer, started_with: &Config) {
        let reloaded = self.read().and_then(|(config, policy)| {
            installer.install(&config, policy).map(|()| config.needs_restart_from(started_with))
        });
        match reloaded {
            Ok(false) => tracing::info!("reloaded"),
            Ok(true) => {
                tracing::warn!("reloaded, but new addresses, prices and `[fleet]` need a restart")
            }
            Err(error) => {
                tracing::error!(error = error.to_string(), "not reloaded; the running set-up stays")
            }
        }
    }

    fn versions(&self) -> [Version; 2] {
        [&self.file, &self.policy_file]
            .map(|file| file.metadata().and_then(|it| Ok((it.modified()?, it.len()))).ok())
    }
}
