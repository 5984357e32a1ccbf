//! The gateway as a program: its files, its signals and its fleet.

#![cfg(unix)]

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::client::{get, text};
use crate::gateway::{POLICY, ask, config, engine, short};
use crate::support::{assert_near, eventually, metric_sum, secs};

struct Process {
    child: Child,
    folder: TempDir,
    api: SocketAddr,
    admin: SocketAddr,
}

impl Process {
    async fn start(config: &str, policy: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = |name| folder.path().join(name);
        std::fs::write(file("gateway.toml"), on_any_port(config)).unwrap();
        std::fs::write(file("policy.toml"), policy).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_fair-admission"));
        command
            .arg("gateway")
            .arg(file("gateway.toml"))
            .stderr(std::fs::File::create(file("log")).unwrap());
        let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut address = async || {
            let line = lines.next_line().await.unwrap().expect("it did not start");
            line.split("//").nth(1).unwrap().trim_end_matches("/v1").parse().unwrap()
        };
        let (api, admin) = (address().await, address().await);
        tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
        Self { child, folder, api, admin }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    async fn logs(&self, words: &str, times: usize) {
        eventually(words, || {
            std::fs::read_to_string(self.file("log")).unwrap().matches(words).count() == times
        })
        .await;
    }

    async fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.child.id().unwrap());
        assert!(Command::new("sh").args(["-c", &command]).status().await.unwrap().success());
    }

    async fn partition(&self) -> Value {
        serde_json::from_str::<Value>(&text(get(self.admin, "/?format=json", None).await).await)
            .unwrap()["partitions"][0]
            .take()
    }
}

fn on_any_port(config: &str) -> String {
    format!("listen = '127.0.0.1:0'\nadmin_listen = '127.0.0.1:0'\n{config}")
}

#[tokio::test]
async fn it_reloads_on_a_change_or_a_signal_and_a_bad_file_changes_nothing() {
    let (_, down) = crate::client::listen().await;
    let mut gateway = Process::start(&config(&[down], ""), POLICY).await;
    let status = async |key| ask(gateway.api, key, short()).await.status();
    assert_eq!([status("sk-a").await, status("sk-new").await], [502, 401]);

    let new = on_any_port(&config(&[engine().await], "")).replace("sk-a ", "sk-new ");
    std::fs::write(gateway.file("gateway.toml"), &new).unwrap();
    gateway.logs(": reloaded", 1).await;
    assert_eq!([status("sk-a").await, status("sk-new").await], [401, 200]);
    std::fs::write(gateway.file("policy.toml"), POLICY.replace("32", "7")).unwrap();
    gateway.logs(": reloaded", 2).await;
    gateway.signal("HUP").await;
    gateway.logs(": reloaded", 3).await;

    std::fs::write(
        gateway.file("gateway.toml"),
        new.replace("sk-new ", "sk-a ").replace("small", "other"),
    )
    .unwrap();
    gateway.logs("the policy has no `[partition.other]`", 1).await;
    assert_eq!([status("sk-a").await, status("sk-new").await], [401, 200]);
    assert_eq!(gateway.partition().await["capacity"], 7);
    assert!(
        metric_sum(
            &text(get(gateway.admin, "/metrics", None).await).await,
            "settled_cost_total",
            &[]
        ) > 0.0
    );

    gateway.signal("TERM").await;
    assert!(gateway.child.wait().await.unwrap().success());
}

#[tokio::test]
async fn it_has_help() {
    let output = Command::new(env!("CARGO_BIN_EXE_fair-admission"))
        .args(["gateway", "--help"])
        .output()
        .await
        .unwrap();
    assert!(
        output.status.success()
            && String::from_utf8_lossy(&output.stdout)
                .contains("Usage: fair-admission gateway [FILE]")
    );
}

/// The tokens that two tenants get in five seconds. One has long prompts and uses all gateways, the other one.
async fn tokens(gateways: &[Process]) -> [f64; 2] {
    let from = Instant::now() + secs(4.0);
    let mut clients = JoinSet::new();
    let places = gateways.iter().map(|gateway| (0, gateway.api)).chain([(1, gateways[0].api)]);
    for (tenant, api) in places.flat_map(|place| [place; 45]) {
        clients.spawn(async move {
            let (body, mut tokens) =
                (json!({ "model": "m", "messages": "word".repeat([400, 100][tenant]) }), 0.0);
            _ = tokio::time::timeout_at(from + secs(5.0), async {
                loop {
                    let answer = text(ask(api, ["sk-a", "sk-b"][tenant], body.clone()).await).await;
                    let used =
                        serde_json::from_str::<Value>(&answer).unwrap()["usage"]["total_tokens"]
                            .as_f64();
                    tokens += if Instant::now() > from { used.unwrap() } else { 0.0 };
                }
            })
            .await;
            (tenant, tokens)
        });
    }
    let counts = clients.join_all().await;
    [0, 1].map(|tenant| counts.iter().filter(|count| count.0 == tenant).map(|count| count.1).sum())
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn three_gateways_share_tokens_fairly() {
    let server = crate::server::Server::start(crate::server::free_port(), "").unwrap();
    let answer = async |axum::Json(request): axum::Json<Value>| {
        sleep(secs(0.25)).await;
        let input = request["messages"].as_str().unwrap().len() / 4;
        axum::Json(
            json!({ "usage": { "prompt_tokens": input, "completion_tokens": 0, "total_tokens": input } }),
        )
    };
    let engine = crate::gateway::serve(
        axum::Router::new().route(crate::gateway::CHAT, axum::routing::post(answer)),
    )
    .await;
    let run = async |capacity: usize, fleet: String| {
        let policy = format!(
            "version = 1\ncharge = 'cost'\n[partition.small]\ncapacity = {capacity}\nfallback = 10"
        );
        let mut gateways = Vec::new();
        for _ in 0..3 {
            gateways.push(Process::start(&config(&[engine], &fleet), &policy).await);
        }
        (tokens(&gateways).await, gateways)
    };
    let fleet = format!("[fleet]\nurls = ['{}']\nname = 'test'", server.url());
    let ((apart, _), (together, mut gateways)) =
        (run(10, String::new()).await, run(30, fleet).await);
    println!("tokens apart: {apart:?}; as a fleet: {together:?}");
    assert!(apart[0] > 5.0 * apart[1]);
    assert_near(together[0] / together[1], 1.0, 0.2);

    for gateway in &mut gateways {
        gateway.signal("TERM").await;
        assert!(gateway.child.wait().await.unwrap().success());
    }
    let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    assert_eq!(redis::cmd("DBSIZE").query(&mut connection), Ok(0));
}
