//! What each tenant got under each rival, as a table.

use std::fmt;
use std::time::Duration;

use super::rivals::Setup;
use super::simulate::Fate;
use super::trace::{Request, Trace};

/// The tenants that sent the most get a row each, and the rest share one.
const ROWS: usize = 30;

#[derive(Default)]
pub struct Outcome {
    pub service: f64,
    pub rejected: usize,
    over_rate: usize,
    /// In seconds, sorted.
    waits: Vec<f64>,
}

impl Outcome {
    pub fn wait(&self, percentile: usize) -> Option<f64> {
        self.waits.get(self.waits.len() * percentile / 100).copied()
    }
}

#[derive(Default)]
pub struct Row {
    pub tenant: String,
    pub sent: usize,
    pub outcomes: [Outcome; 3],
}

pub struct Report<'a> {
    trace: &'a Trace,
    pub setup: &'a Setup,
    /// The heaviest sender first.
    pub rows: Vec<Row>,
    total: Row,
}

fn service(request: &Request) -> f64 {
    request.tokens.map_or(request.hold.as_secs_f64(), |tokens| tokens as f64)
}

impl<'a> Report<'a> {
    pub fn new(trace: &'a Trace, setup: &'a Setup, runs: [Vec<Fate>; 3]) -> Self {
        let mut ranked: Vec<_> = (0..trace.tenants.len()).map(|tenant| (tenant, 0.0)).collect();
        trace.requests.iter().for_each(|request| ranked[request.tenant].1 += service(request));
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let (mut rows, mut row_of) = (Vec::new(), vec![ROWS; ranked.len()]);
        for (row, &(tenant, _)) in ranked.iter().take(ROWS).enumerate() {
            row_of[tenant] = row;
            rows.push(Row {
                tenant: trace.tenants[tenant].replace(char::is_control, "\u{fffd}"),
                ..Row::default()
            });
        }
        rows.extend((ranked.len() > ROWS).then(|| Row {
            tenant: format!("({} others)", ranked.len() - ROWS),
            ..Row::default()
        }));

        let mut total = Row { tenant: "(all)".into(), ..Row::default() };
        for (index, request) in trace.requests.iter().enumerate() {
            for row in [&mut rows[row_of[request.tenant]], &mut total] {
                row.sent += 1;
                for (outcome, fates) in row.outcomes.iter_mut().zip(&runs) {
                    let Fate { waited, was_over_rate } = fates[index];
                    outcome.over_rate += usize::from(was_over_rate);
                    outcome.waits.extend(waited.as_ref().map(Duration::as_secs_f64));
                    outcome.service += waited.map_or(0.0, |_| service(request));
                    outcome.rejected += usize::from(waited.is_none());
                }
            }
        }
        let outcomes = rows.iter_mut().chain([&mut total]).flat_map(|row| &mut row.outcomes);
        outcomes.for_each(|outcome| outcome.waits.sort_unstable_by(f64::total_cmp));
        Self { trace, setup, rows, total }
    }

    pub fn service_unit(&self) -> &'static str {
        if self.trace.requests[0].tokens.is_some() {
            "tokens (input + 2 × output)"
        } else {
            "slot-seconds"
        }
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Trace { tenants, requests, .. }, Setup { capacity, demand, rivals }) =
            (self.trace, self.setup);
        let span = requests[requests.len() - 1].at.as_secs_f64();
        writeln!(
            f,
            "{} requests of {} tenants over {span:.1} s ask for {demand:.1} slots, and have {capacity}.",
            requests.len(),
            tenants.len()
        )?;
        writeln!(f, "Service is in {}, and waits are in seconds.\n", self.service_unit())?;

        let width =
            self.rows.iter().map(|row| row.tenant.chars().count()).max().unwrap_or(0).clamp(6, 40);
        write!(f, "{:width$} {:>8}", "", "")?;
        rivals.iter().try_for_each(|rival| write!(f, " | {:^35}", rival.name))?;
        writeln!(
            f,
            "\n{:width$} {:>8}{}",
            "tenant",
            "sent",
            " |    service     p50     p99 rejected".repeat(3)
        )?;
        for row in self.rows.iter().chain([&self.total]) {
            write!(f, "{:width$.width$} {:>8}", row.tenant, row.sent)?;
            for outcome in &row.outcomes {
                let [p50, p99] = [50, 99].map(|percentile| {
                    outcome.wait(percentile).map_or("-".into(), |wait| format!("{wait:.2}"))
                });
                write!(
                    f,
                    " | {:>10.0} {p50:>7} {p99:>7} {:>8}",
                    outcome.service, outcome.rejected
                )?;
            }
            match row.outcomes.iter().map(|outcome| outcome.over_rate).sum() {
                0usize => writeln!(f)?,
                held => writeln!(f, "  {held} held back by a rate")?,
            }
        }
        Ok(())
    }
}
