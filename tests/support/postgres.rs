//! A PostgreSQL of a test's own.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use deadpool_postgres::tokio_postgres::NoTls;
use deadpool_postgres::{Config, Pool, PoolConfig};

pub const CONNECTIONS: usize = 16;
const NOBODY: u32 = 65534;

pub struct Postgres {
    folder: tempfile::TempDir,
    port: u16,
}

impl Postgres {
    pub fn start() -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server = Self { folder: tempfile::tempdir().unwrap(), port };
        if server.folder.path().metadata().unwrap().uid() == 0 {
            // PostgreSQL refuses to run as root.
            chown(server.folder.path(), Some(NOBODY), None).unwrap();
        }
        let options = format!("-h 127.0.0.1 -p {port} -k '' -c jit=off");
        assert!(server.run("initdb", &["--username=test", "--auth=trust", "--no-sync"]));
        assert!(server.run("pg_ctl", &["start", "--wait", "--log=log", "-o", &options]));
        server
    }

    fn run(&self, program: &str, arguments: &[&str]) -> bool {
        let folder = self.folder.path();
        let mut command = Command::new(programs().join(program));
        command.args(arguments).env("PGDATA", folder.join("data")).current_dir(folder);
        let owner = folder.metadata().unwrap().uid();
        command.uid(owner).stdout(Stdio::null()).status().is_ok_and(|status| status.success())
    }

    pub fn url(&self) -> String {
        format!("postgres://test@127.0.0.1:{}/postgres", self.port)
    }

    pub fn pool(&self) -> Pool {
        let config = Config {
            url: Some(self.url()),
            pool: Some(PoolConfig::new(CONNECTIONS)),
            ..Config::default()
        };
        config.create_pool(None, NoTls).unwrap()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.run("pg_ctl", &["stop", "--mode=immediate"]);
    }
}

/// Where Debian puts them.
fn programs() -> PathBuf {
    let versions =
        Path::new("/usr/lib/postgresql").read_dir().expect("PostgreSQL is not installed");
    versions.map(|version| version.unwrap().path().join("bin")).max().unwrap()
}
