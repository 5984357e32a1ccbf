//! One task's line to the server, on which it runs a script.

use std::time::Duration;

use redis::{Cmd, ErrorKind, FromRedisValue, RedisError, RedisResult, Script, ServerErrorKind};
use tokio::time::timeout;

use super::FleetError;
use super::server::{Connection, Server};

/// A cluster's answer is followed to another node at most this often.
const REDIRECTS: usize = 3;

pub(super) struct Lua {
    script: Script,
    /// Whether the server may have the script already.
    is_cached: bool,
}

impl Lua {
    pub(super) fn new(text: &str) -> Self {
        Self { script: Script::new(text), is_cached: true }
    }

    /// A script that is loaded each time that it runs.
    pub(super) fn uncached(text: &str) -> Self {
        Self { is_cached: false, ..Self::new(text) }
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
    /// The node that a cluster is moving the keys to.
    importer: Option<Connection>,
}

impl Link {
    pub(super) fn new(server: Server) -> Self {
        Self { server, connection: None, importer: None }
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
                let answer = self.follow(&mut used, lua, &mut arguments).await;
                if answer.as_ref().err().is_none_or(is_migration) {
                    self.connection = Some(used);
                    return answer;
                }
            }
            let mut fresh = self.server.connect().await?;
            let answer = self.follow(&mut fresh, lua, &mut arguments).await?;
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

    /// Runs the script on the node that has its keys. All of a link's keys are in one slot of a cluster.
    async fn follow<T: FromRedisValue>(
        &mut self,
        node: &mut Connection,
        lua: &Lua,
        arguments: &mut impl FnMut(&mut Cmd),
    ) -> RedisResult<T> {
        let mut answer = evaluate(node, lua, arguments, false).await;
        for _ in 0..REDIRECTS {
            let Err(error) = &answer else { break };
            let Some((address, _)) = error.redirect_node() else { break };
            if error.kind() != ErrorKind::Server(ServerErrorKind::Ask) {
                *node = self.server.reach(node, address).await?;
                answer = evaluate(node, lua, arguments, false).await;
                continue;
            }
            let mut importer = match self.importer.take().filter(|it| it.is_at(address)) {
                Some(known) => known,
                None => self.server.reach(node, address).await?,
            };
            answer = evaluate(&mut importer, lua, arguments, true).await;
            self.importer = answer.as_ref().err().is_none_or(is_migration).then_some(importer);
        }
        answer
    }
}

async fn evaluate<T: FromRedisValue>(
    Connection { channel, .. }: &mut Connection,
    lua: &Lua,
    arguments: &mut impl FnMut(&mut Cmd),
    is_asking: bool,
) -> RedisResult<T> {
    let mut call = redis::cmd("EVALSHA");
    arguments(call.arg(lua.script.get_hash()));
    let mut must_load = !lua.is_cached;
    loop {
        if must_load {
            lua.script.load_async(channel).await?;
        }
        if is_asking {
            redis::cmd("ASKING").exec_async(channel).await?;
        }
        match call.query_async(channel).await {
            Err(error)
                if !must_load && error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) =>
            {
                must_load = true
            }
            answer => return answer,
        }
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
        _ => "",
    }
}
