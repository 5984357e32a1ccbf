//! Reads the gateway's file and its policy again when either changes, or on request.

use std::path::Path;

use tower::BoxError;
use tower_fair_admission::Policy;

use super::config::Config;
use super::setup::Installer;
use crate::watch::WatchedFile;

pub struct Files {
    file: WatchedFile,
    /// The one that the gateway's file named when it was last read.
    policy_file: WatchedFile,
}

impl Files {
    pub fn new(file: &Path) -> Self {
        Self { file: WatchedFile::new(file), policy_file: WatchedFile::default() }
    }

    pub fn read(&mut self) -> Result<(Config, Policy), BoxError> {
        self.policy_file.begin_reading();
        let config = Config::load(self.file.begin_reading())?;
        self.policy_file = WatchedFile::new(&config.policy);
        Ok((config, crate::load_policy(self.policy_file.begin_reading())?))
    }

    pub fn have_changed(&mut self) -> bool {
        self.file.has_changed() | self.policy_file.has_changed()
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
}
