//! How `replay` reads logs, and what it makes of them.

use std::time::Duration;

use clap::Parser;
use fair_admission::replay::{self, trace::Request, trace::Trace};
use tower_fair_admission::{Class, Ticket};

const LOG: &str = "time,tenant,duration\n10.5,zoë,2\n10,acme,0.25\n";

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Trace, String> {
    read_with("", name, bytes)
}

fn read_with(columns: &str, name: &str, bytes: impl AsRef<[u8]>) -> Result<Trace, String> {
    let columns = columns.split_whitespace().map(str::parse).collect::<Result<Vec<_>, _>>()?;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    replay::trace::read(&[folder.path().join(name)], &columns).map_err(|error| error.to_string())
}

fn request(at: u64, tenant: usize, hold: u64, tokens: Option<u64>) -> Request {
    Request {
        at: Duration::from_millis(at),
        tenant,
        hold: Duration::from_millis(hold),
        tokens,
        ..Request::default()
    }
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let expected = Trace {
        tenants: vec!["acme".into(), "zoë".into()],
        requests: vec![request(0, 0, 250, None), request(500, 1, 2000, None)],
        labels: vec![],
    };
    for variant in [
        LOG.as_bytes().to_vec(),
        format!("\u{feff}{}", LOG.replace('\n', "\r\n")).into(),
        format!("\u{feff}{LOG}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        LOG.chars().map(|c| c as u8).collect(),
        LOG.replace(',', ";").replace('.', ",").into(),
        LOG.replace(',', "\t").into(),
        LOG.replace(',', " | ").into(),
        "Export of Monday\n\n Duration (ms) ,TENANT,Time,note\n\n250,\"acme\",2024-01-31T23:59:59.75Z,x\n,,,\n2000,zoë,2024-02-01 00:00:00.25\n".into(),
        "time,tenant,duration\n10,acme,250ms\ntime,tenant,duration\n10.5,zoë,2s".into(),
    ] {
        assert_eq!(read("log.csv", &variant).as_ref(), Ok(&expected), "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn logs_of_tokens_are_priced_and_a_file_without_tenants_is_one() {
    let with_tenants =
        read("log.csv", "time_s,tenant,input_tokens,output_tokens\n3.5,code,5000,40\n");
    let without = read(
        "code.csv",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03.9799600,5000,40\n",
    );
    assert_eq!(
        with_tenants,
        Ok(Trace {
            tenants: vec!["code".into()],
            requests: vec![request(0, 0, 2000, Some(5080))],
            labels: vec![]
        })
    );
    assert_eq!(without, with_tenants);
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    for (row, problem) in [
        ("soon,acme,1", "`time` is \"soon\""),
        ("#VALUE!,acme,1", "`time` is \"#VALUE!\""),
        ("1,acme,-1", "`duration` is \"-1\""),
        ("1,acme,NaN", "`duration` is \"NaN\""),
        ("1,acme,1e18", "`duration` is \"1e18\""),
        ("1,,1", "`tenant` is missing"),
        ("1,acme", "`duration` is missing"),
        ("1,acme,1,5", "it has 4 cells"),
    ] {
        let error = read("log.csv", format!("{LOG}\n\n{row}\n")).unwrap_err();
        assert!(error.contains(&format!("log.csv: line 6: {problem}")), "{error}");
    }
    assert!(read("log.csv", "time,tenant,duration\n").unwrap_err().contains("no requests"));
    assert!(read("log.csv", "1,acme,1\n").unwrap_err().contains("no header"));
}

#[test]
fn each_rival_gets_its_own_column_and_the_plots_keep_names_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    std::fs::write(
        path("log.csv"),
        format!("time,tenant,duration\n{}0.5,<quiet>,1\n", "0,hog,1\n".repeat(9)),
    )
    .unwrap();
    std::fs::write(path("policy.toml"), "version = 1\nqueue_budget = 6\nmax_queued_requests_per_tenant = 4\n[partition.p]\ncapacity = 99").unwrap();
    let arguments = [
        "replay",
        &path("log.csv"),
        "--policy",
        &path("policy.toml"),
        "--capacity",
        "1",
        "--out",
        &path("plots"),
    ];
    let mut out = Vec::new();
    replay::replay(&replay::Arguments::parse_from(arguments), &mut out).unwrap();

    let out = String::from_utf8(out).unwrap();
    let row = |tenant| {
        out.lines()
            .find(|line| line.starts_with(tenant))
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(row("hog"), "hog 9 | 7 3.00 6.00 2 | 5 2.00 4.00 4 | 5 3.00 5.00 4");
    assert_eq!(row("<quiet>"), "<quiet> 1 | 0 - - 1 | 1 4.50 4.50 0 | 1 0.50 0.50 0");
    for plot in ["waits", "rejections", "service"] {
        let svg = std::fs::read_to_string(path(&format!("plots/{plot}.svg"))).unwrap();
        assert!(svg.contains("&lt;quiet&gt;") && svg.contains("fair admission"));
    }
}

#[test]
fn columns_of_any_name_and_json_lines_read_as_the_plain_log_does() {
    let json = r#"{"ts": 12.5, "time": "x", "request": {"a.b": ["zoë"]}, "tookMs": 2000}

{"ts": "10.25", "request": {"a.b": ["acme"]}, "tookMs": 250, "more": {}}"#;
    for (columns, log) in [
        ("tenant=request.a.b.0 end=ts duration=tookMs", json),
        ("tenant=App end=timestamp", "app,timestamp,duration\nzoë,2.5,2\nacme,0.25,0.25\n"),
        ("time=from end=to", "from,to,tenant\n0.5,2.5,zoë\n0,0.25,acme\n"),
    ] {
        assert_eq!(read_with(columns, "log", log), read("log", LOG), "{log}");
    }
    let began_before_zero = read("log", "end,duration\n1,5\n2,1\n").unwrap();
    assert_eq!(began_before_zero.requests[1].at, Duration::from_secs(5));
}

#[test]
fn classes_tiers_and_subtenants_reach_the_tickets() {
    let log = "time,duration,tenant,plan,user,class\n1,1,acme,pro,web,BULK\n2,1,acme,,,\n";
    let trace = read_with("tier=plan subtenant=user", "log", log).unwrap();
    let tickets: Vec<_> = trace.requests.iter().map(|request| trace.ticket(request)).collect();
    assert_eq!(
        tickets,
        [Ticket::new("acme").tier("pro").subtenant("web").class(Class::Bulk), Ticket::new("acme")]
    );
    assert!(
        read("log", log.replace("BULK", "gold"))
            .unwrap_err()
            .contains("line 2: `class` is \"gold\"")
    );
}

#[test]
fn a_missing_column_is_an_error_that_lists_those_found() {
    for (columns, log, problem) in [
        (
            "tenant=app",
            "Log of the first of May\ntime;user;duration\n",
            r#"no column "app"; the columns found are ["time", "user", "duration"]"#,
        ),
        ("", r#"{"ts": 1, "request": {"ip": "a"}}"#, r#"found are ["request.ip", "ts"]"#),
        ("", "{\"time\": 1, \"duration\": 1}\n{\"time\": 2,", "line 2 is not one JSON object"),
        ("", "{\"time\": 1, \"duration\": 1}\n{\"time\": 2}", "line 2: `duration` is missing"),
        ("", "time,end\n2,1\n", "`end` is \"1\", but must be after"),
        ("user=app", LOG, "must be time, end, tenant"),
    ] {
        let error = read_with(columns, "log", log).unwrap_err();
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn tenants_that_differ_only_in_case_or_unicode_form_are_found() {
    let trace = read("log", format!("{LOG}1,ACME,1\n1,zoe\u{308},1\n1,zoe,1\n")).unwrap();
    assert_eq!(trace.lookalikes(), [["ACME", "acme"], ["zoe\u{308}", "zoë"]]);
}

#[test]
fn the_report_says_who_was_held_back_by_a_rate() {
    let folder = tempfile::tempdir().unwrap();
    let [log, policy] = ["log.csv", "policy.toml"]
        .map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    std::fs::write(&log, format!("time,tenant,duration\n{}5,quiet,1\n", "0,hog,0.1\n".repeat(6)))
        .unwrap();
    std::fs::write(
        &policy,
        "version = 1\ncapacity = 9\n[default_tenant]\nrequest_rate = \"1/10s\"",
    )
    .unwrap();
    let mut out = Vec::new();
    replay::replay(&replay::Arguments::parse_from(["replay", &log, "--policy", &policy]), &mut out)
        .unwrap();
    let out = String::from_utf8(out).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        out.contains("| 0 20.00 30.00 2 5 held back by a rate (all)")
            && out.matches("held back").count() == 2,
        "{out}"
    );
}

#[test]
fn the_routes_of_a_log_are_listed_by_the_time_that_they_take() {
    let row = |n: usize| match n % 4 {
        0 => format!("{n},t{},2,post,/reports/{n}?format=csv\n", n % 5),
        1 => format!(
            "{n},t{},0.5,,https://example.com/users/name{}/repos\n",
            n % 5,
            char::from(b'a' + (n % 26) as u8).to_string().repeat(1 + n / 100)
        ),
        2 => format!("{n},t{},0.1,,DELETE /items/{n} HTTP/1.1\n", n % 5),
        _ => format!("{n},t0,0.01,GET,/hooks/a-secret\n"),
    };
    let log = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &log,
        format!("time,tenant,duration,method,uri\n{}", String::from_iter((0..1200).map(row))),
    )
    .unwrap();
    let (status, out) = crate::run(&["replay", log.path().to_str().unwrap()]);
    let out = out.split_whitespace().collect::<Vec<_>>().join(" ");
    let expected = "route 300 600.0 2.000 2.000 POST /reports/{id} 300 150.0 0.500 0.500 GET /users/{id}/repos \
        300 30.0 0.100 0.100 DELETE /items/{id} 300 3.0 0.010 0.010 GET /*/*";
    assert!(status == 0 && out.ends_with(expected), "{out}");
}
