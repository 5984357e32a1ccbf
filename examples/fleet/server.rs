//! A Redis or Valkey server of our own on loopback, which keeps nothing. `REDIS_SERVER` names the
//! program, if it is not `redis-server`.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub struct Server {
    pub port: u16,
    pub process: Child,
    #[allow(dead_code, reason = "only the tests use it")]
    pub folder: tempfile::TempDir,
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .and_then(|listener| listener.local_addr())
        .expect("no free port")
        .port()
}

impl Server {
    /// `settings` are more arguments, separated by spaces.
    pub fn start(port: u16, settings: &str) -> io::Result<Self> {
        Self::with_file(port, "save ''", settings)
    }

    /// A Sentinel, with this text as its file.
    #[allow(dead_code, reason = "only the tests use it")]
    pub fn sentinel(port: u16, file: &str) -> io::Result<Self> {
        Self::with_file(port, file, "--sentinel")
    }

    fn with_file(port: u16, file: &str, settings: &str) -> io::Result<Self> {
        let program = std::env::var_os("REDIS_SERVER").unwrap_or(OsString::from("redis-server"));
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("server.conf"), file)?;
        let mut command = Command::new(&program);
        command
            .args(["server.conf", "--bind", "127.0.0.1", "--port", &port.to_string()])
            .args(settings.split_whitespace())
            .current_dir(&folder)
            .stdout(Stdio::null());
        let process = command
            .spawn()
            .map_err(|error| io::Error::other(format!("cannot run {program:?}: {error}")))?;
        let mut server = Self { port, process, folder };
        // A process that another thread is starting can briefly keep `free_port`'s listener open. That
        // listener takes connections, and keeps the server from binding the port.
        for _ in 0..1000 {
            if server.answers().unwrap_or(false) {
                return Ok(server);
            }
            if server.process.try_wait()?.is_some() {
                server.process = command.spawn()?;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Err(io::Error::other(format!("{program:?} did not start")))
    }

    /// A refusal for want of a password is an answer too.
    fn answers(&self) -> io::Result<bool> {
        let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", self.port))?, [0]);
        stream.set_read_timeout(Some(Duration::from_secs(1)))?;
        stream.write_all(b"PING\r\n")?;
        stream.read_exact(&mut reply)?;
        Ok(matches!(&reply, b"+" | b"-"))
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
