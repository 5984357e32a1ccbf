//! One task's line to the server, on which it runs a script.

use std::time::Duration;

use redis::{Cmd, ErrorKind, FromRedisValue, RedisError, RedisResult, Script, ServerErrorKind};
use tokio::time::timeout;

use super::FleetError;
use super::server::{Connection, Server};

pub(super) struct Lua {
    text: &'static str,
    script: Script,
}

impl Lua {
    pub(super) fn new(text: &'static str) -> Self {
        Self { text, script: Script::new(text) }
    }
}

pub(super) struct Failure {
    pub(super) error: FleetError,
    /// Whether a cluster is moving the keys to another node. They are intact, and will soon be in reach.
    pub(super) is_migration: bool,
}

pub(super) struct Link {
    server: Server,
    /// Taken for each exchange, so that one that fails or times out is not used again.
    connection: Option<Connection>,
}

impl Link {
    pub(super) fn new(server: Server) -> Self {
        Self { server, connection: None }
    }

    /// `arguments` adds the number of keys, the keys and the rest. It is called for each attempt.
    pub(super) async fn run<T: FromRedisValue>(
        &mut self,
        lua: &Lua,
        mut arguments: impl FnMut(&mut Cmd),
        patience: Duration,
    ) -> Result<T, Failure> {
        let exchange = async {
            // It may have been closed while it was idle, or its node may no longer be the primary.
            if let Some(mut used) = self.connection.take() {
                let answer = evaluate(&mut used, lua, &mut arguments).await;
                if answer.as_ref().err().is_none_or(is_migration) {
                    self.connection = Some(used);
                    return answer;
                }
            }
            let mut fresh = self.server.connect(patience).await?;
            let answer = evaluate(&mut fresh, lua, &mut arguments).await?;
            self.connection = Some(fresh);
            Ok(answer)
        };
        let (cause, is_migration) = match timeout(patience, exchange).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => (format!("{}{error}", explanation(&error)), is_migration(&error)),
            Err(_) => (format!("no answer in {patience:?}"), false),
        };
        Err(Failure { error: self.server.error(&cause), is_migration })
    }
}

async fn evaluate<T: FromRedisValue>(
    connection: &mut Connection,
    lua: &Lua,
    arguments: &mut impl FnMut(&mut Cmd),
) -> RedisResult<T> {
    let mut call = |command, script| {
        let mut call = redis::cmd(command);
        arguments(call.arg(script));
        call
    };
    let by_hash = call("EVALSHA", lua.script.get_hash());
    let answer = match connection {
        Connection::Single(node) => by_hash.query_async(node).await,
        Connection::Cluster(cluster) => by_hash.query_async(cluster).await,
    };
    if answer
        .as_ref()
        .err()
        .is_none_or(|error| error.kind() != ErrorKind::Server(ServerErrorKind::NoScript))
    {
        return answer;
    }
    match connection {
        Connection::Single(node) => {
            lua.script.load_async(node).await?;
            by_hash.query_async(node).await
        }
        // Loading it would need every node to be up.
        Connection::Cluster(cluster) => call("EVAL", lua.text).query_async(cluster).await,
    }
}

fn is_migration(error: &RedisError) -> bool {
    matches!(error.kind(), ErrorKind::Server(ServerErrorKind::TryAgain | ServerErrorKind::Ask))
}

fn explanation(error: &RedisError) -> &'static str {
    match error.kind() {
        ErrorKind::Server(ServerErrorKind::ReadOnly) => {
            "it is a read-only replica, and the fleet needs the primary: "
        }
        ErrorKind::Server(ServerErrorKind::NoPerm) => {
            "its access list must allow the keys `fair-admission:*` and the commands in the fleet's guide: "
        }
        ErrorKind::Server(ServerErrorKind::Moved) => {
            "in a cluster, the access list must allow `CLUSTER SLOTS`: "
        }
        _ => "",
    }
}
