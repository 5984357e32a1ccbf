//! The routes that `auto` would find in a log.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::Duration;

use tower_fair_admission::Admission;

use super::trace::Trace;

/// The routes that take the most time get a row each.
const ROWS: usize = 50;

/// Writes nothing if the log has no paths.
pub fn write(trace: &Trace, out: &mut impl Write) -> io::Result<()> {
    let targets =
        trace.requests.iter().filter_map(|request| trace.labels[request.target?].split_once(' '));
    let is_odd =
        |method: &&str| !method.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-');
    if let Some(method) = targets.map(|(method, _)| method).find(is_odd) {
        eprintln!("warning: {method:?} is no usual method, and has routes of its own");
    }
    let admission = Admission::auto();
    let found = || {
        trace.requests.iter().filter_map(|request| {
            let (method, path) = trace.labels[request.target?].split_once(' ')?;
            Some((
                admission.learn_route(&trace.tenants[request.tenant], method, path)?,
                request.hold,
            ))
        })
    };
    // The first pass teaches the finder, so that early requests count under the routes that it settles on.
    found().for_each(drop);
    let mut routes = HashMap::<_, Vec<Duration>>::new();
    found().for_each(|(route, hold)| routes.entry(route).or_default().push(hold));
    if routes.is_empty() {
        return Ok(());
    }
    let seconds = |holds: &[Duration]| holds.iter().map(Duration::as_secs_f64).sum::<f64>();
    let mut routes =
        Vec::from_iter(routes.into_iter().map(|(route, holds)| (seconds(&holds), route, holds)));
    routes.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(&b.1)));
    writeln!(
        out,
        "\n`auto` finds {} routes. A segment shows as * until three tenants have used it.\n",
        routes.len()
    )?;
    writeln!(out, "{:>10} {:>12} {:>8} {:>8}  route", "requests", "slot-seconds", "p50", "p99")?;
    for (total, route, holds) in routes.iter_mut().take(ROWS) {
        holds.sort_unstable();
        let [p50, p99] =
            [50, 99].map(|percentile| holds[holds.len() * percentile / 100].as_secs_f64());
        let route = route.replace(char::is_control, "\u{fffd}");
        writeln!(out, "{:>10} {total:>12.1} {p50:>8.3} {p99:>8.3}  {route}", holds.len())?;
    }
    if routes.len() > ROWS {
        writeln!(out, "and {} more", routes.len() - ROWS)?;
    }
    Ok(())
}
