//! The gateway's own file. `gateway.toml` shows every key.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tower::BoxError;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub policy: PathBuf,
    pub input_price: u64,
    pub cached_input_price: Option<u64>,
    pub output_price: u64,
    pub keys: HashMap<String, String>,
    pub partition: BTreeMap<String, Partition>,
    pub fleet: Option<Fleet>,
}

#[derive(Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Fleet {
    pub urls: Vec<String>,
    pub name: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 8080).into(),
            admin_listen: ([127, 0, 0, 1], 9090).into(),
            policy: "policy.toml".into(),
            input_price: 1,
            cached_input_price: None,
            output_price: 1,
            keys: HashMap::new(),
            partition: BTreeMap::new(),
            fleet: None,
        }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Partition {
    pub models: Vec<String>,
    pub replicas: Vec<String>,
    pub metrics_path: String,
    pub max_requests_per_replica: usize,
    pub response_timeout_seconds: u64,
    pub frame_timeout_seconds: u64,
    pub stall_seconds: u64,
    pub api_key: Option<String>,
}

impl Default for Partition {
    fn default() -> Self {
        Self {
            models: Vec::new(),
            replicas: Vec::new(),
            metrics_path: "/metrics".to_owned(),
            max_requests_per_replica: 512,
            response_timeout_seconds: 600,
            frame_timeout_seconds: 120,
            stall_seconds: 60,
            api_key: None,
        }
    }
}

impl Config {
    pub fn load(file: &Path) -> Result<Self, BoxError> {
        let in_file = |cause: &dyn std::fmt::Display| format!("{}: {cause}", file.display());
        let bytes = std::fs::read(file).map_err(|error| in_file(&error))?;
        let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else {
            return Err(in_file(&"it must be saved as UTF-8").into());
        };
        let mut config = Self::parse(&text).map_err(|error| in_file(&error))?;
        config.policy = file.parent().unwrap_or(file).join(config.policy);
        Ok(config)
    }

    /// Whether the two differ in a setting that is read only at start-up.
    pub fn needs_restart_from(&self, running: &Self) -> bool {
        let fixed = |it: &Self| {
            (it.listen, it.admin_listen, it.input_price, it.cached_input_price, it.output_price)
        };
        fixed(self) != fixed(running) || self.fleet != running.fleet
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        // The error's own text quotes the line, and its message the word at fault. That may be a key.
        let config: Self = toml::from_str(text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let line = text.get(..span.start).unwrap_or_default().split('\n').count();
            let word = text.get(span).unwrap_or_default().trim_matches(['"', '\'']);
            let message = error.message().replace(&format!("`{word}`"), "here");
            format!("line {line}: {}", message.replace(&format!("{word:?}"), "here"))
        })?;
        if config.keys.is_empty() || config.keys.keys().any(|key| key.trim().is_empty()) {
            return Err("`keys` must have at least one key, and no empty one".to_owned());
        }
        if config.partition.is_empty() {
            return Err("there must be at least one `[partition.NAME]`".to_owned());
        }
        let mut owners = HashMap::new();
        for (name, partition) in &config.partition {
            if partition.models.is_empty() || partition.replicas.is_empty() {
                return Err(format!("partition {name:?} must have `models` and `replicas`"));
            }
            if partition.replicas.iter().any(|url| url.contains('@')) {
                return Err(format!("partition {name:?} has a URL with a password: use `api_key`"));
            }
            let Partition {
                response_timeout_seconds: response, frame_timeout_seconds: frame, ..
            } = partition;
            if [response, frame, &partition.stall_seconds]
                .iter()
                .any(|seconds| !(1..=86_400).contains(*seconds))
            {
                return Err(format!(
                    "partition {name:?} must have each `_seconds` from 1 to 86400"
                ));
            }
            for model in &partition.models {
                if let Some(other) = owners.insert(model, name) {
                    return Err(format!(
                        "model {model:?} is in partition {other:?} and in {name:?}"
                    ));
                }
            }
        }
        Ok(config)
    }
}
