//! So many requests, or so much cost, in so much time.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

const MAX_AMOUNT: u64 = 1 << 60;
const MAX_PERIOD: Duration = Duration::from_secs(10 * 366 * 86_400);
/// From the longest to the shortest. The first name of each is the one that is written.
const UNITS: [(&[&str], Duration); 6] = [
    (&["day", "days", "d"], Duration::from_secs(86_400)),
    (&["h", "hr", "hour", "hours"], Duration::from_secs(3_600)),
    (&["min", "m", "minute", "minutes"], Duration::from_secs(60)),
    (&["s", "sec", "second", "seconds"], Duration::from_secs(1)),
    (&["ms"], Duration::from_millis(1)),
    (&["ns"], Duration::from_nanos(1)),
];

/// A token bucket. It fills steadily, and holds at most its [burst](Self::burst). A
/// [rolling](Self::rolling) rate is a limit for any stretch of its period instead.
///
/// It reads from text such as `600/min`, `5/10s`, `1000000/day burst 5000` or `15/min rolling`.
///
/// ```
/// use std::time::Duration;
/// use tower_fair_admission::{Policy, Rate, TenantPolicy};
///
/// let free = TenantPolicy::new()
///     .request_rate(Rate::new(600, Duration::from_secs(60)).burst(20))
///     .cost_rate("1000000/day".parse()?);
/// let policy = Policy::auto().tier("free", free).build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Rate {
    pub(crate) amount: u64,
    pub(crate) per: Duration,
    pub(crate) burst: u64,
    pub(crate) is_rolling: bool,
}

impl Rate {
    /// `amount` in each `per`, all of which may be used at once. A policy refuses a rate of zero, and a
    /// time of zero or of over ten years.
    pub fn new(amount: u64, per: Duration) -> Self {
        let amount = amount.min(MAX_AMOUNT);
        Self { amount, per, burst: amount, is_rolling: false }
    }

    /// Sets how much may be used at once after a pause. It must be above zero. Default: the amount.
    pub fn burst(self, burst: u64) -> Self {
        Self { burst: burst.min(MAX_AMOUNT), ..self }
    }

    /// Allows at most the amount in any stretch of the period, as many upstreams count. A token bucket
    /// allows nearly twice that after a pause. A policy refuses a rolling rate with a burst of its own.
    pub fn rolling(self) -> Self {
        Self { is_rolling: true, ..self }
    }

    pub(crate) const ALLOWED: &str = r#"a rate such as "10/s", "600/min", "15/min rolling" or "1000000/day burst 5000", above zero and over at most ten years; write a week, month or year in days, as in "1000/30days""#;

    pub(crate) fn is_valid(self) -> bool {
        self == self.clamped()
    }

    /// The nearest valid rate.
    pub(crate) fn clamped(self) -> Self {
        let per = self.per.clamp(Duration::from_nanos(1), MAX_PERIOD);
        let burst = if self.is_rolling { self.amount } else { self.burst };
        Self { amount: self.amount.max(1), per, burst: burst.max(1), ..self }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nanos = self.per.as_nanos();
        let whole = UNITS.into_iter().find(|(_, unit)| nanos > 0 && nanos % unit.as_nanos() == 0);
        match whole.map_or((0, "s"), |(names, unit)| (nanos / unit.as_nanos(), names[0])) {
            (1, unit) => write!(f, "{}/{unit}", self.amount)?,
            (count, unit) => write!(f, "{}/{count}{unit}", self.amount)?,
        }
        if self.burst != self.amount {
            write!(f, " burst {}", self.burst)?;
        }
        f.write_str(if self.is_rolling { " rolling" } else { "" })
    }
}

/// Case, spaces and underscores make no difference.
impl FromStr for Rate {
    type Err = ParseRateError;

    fn from_str(text: &str) -> Result<Self, ParseRateError> {
        let text = text.replace(|c: char| c.is_whitespace() || c == '_', "").to_ascii_lowercase();
        parse(&text).filter(|rate| rate.is_valid()).ok_or(ParseRateError)
    }
}

fn parse(text: &str) -> Option<Rate> {
    if let Some(rest) = text.strip_suffix("rolling").filter(|rest| !rest.ends_with("rolling")) {
        return parse(rest).map(Rate::rolling);
    }
    let (amount, rest) = text.split_once('/')?;
    let (period, burst) = rest.split_once("burst").unwrap_or((rest, amount));
    let (count, unit) = period.split_at(period.find(|c: char| !c.is_ascii_digit())?);
    let (_, unit) =
        UNITS.into_iter().find(|(names, _)| names.contains(&unit.trim_end_matches(',')))?;
    let count: u64 = if count.is_empty() { 1 } else { count.parse().ok()? };
    let per = Duration::from_nanos(count.checked_mul(unit.as_nanos() as u64)?);
    Some(Rate::new(amount.parse().ok()?, per).burst(burst.parse().ok()?))
}

/// The error for a text that is not a valid [`Rate`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParseRateError;

impl fmt::Display for ParseRateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expected {}", Rate::ALLOWED)
    }
}

impl std::error::Error for ParseRateError {}

/// What a rate counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Measure {
    Requests,
    Cost,
}

/// The measure that holds requests back, among their tenant's rates and among the partition's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scarcity {
    pub(crate) tenant: Option<Measure>,
    pub(crate) partition: Option<Measure>,
}

/// The rates of a tenant or a partition. An empty list inherits.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RateSet {
    pub(crate) requests: Vec<Rate>,
    pub(crate) cost: Vec<Rate>,
}

impl RateSet {
    pub(crate) fn of(&self, measure: Measure) -> &[Rate] {
        if measure == Measure::Requests { &self.requests } else { &self.cost }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.cost.is_empty()
    }

    /// For each measure, the rates of the first of `layers` that has any.
    pub(crate) fn first_of<'a>(
        layers: impl Iterator<Item = &'a Self> + Clone,
    ) -> impl Iterator<Item = (Measure, Rate)> {
        [Measure::Requests, Measure::Cost].into_iter().flat_map(move |measure| {
            let rates =
                layers.clone().map(|layer| layer.of(measure)).find(|rates| !rates.is_empty());
            rates.unwrap_or_default().iter().map(move |&rate| (measure, rate))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_reads_as_it_is_written_and_a_wrong_one_does_not() {
        for text in [
            "10/s",
            "600/min burst 5",
            "5/90s",
            "1000000/day",
            "7/1500ms",
            "15/min rolling",
            "1/86400000000001ns",
        ] {
            assert_eq!(text.parse::<Rate>().unwrap().to_string(), text);
        }
        assert_eq!(
            " 1_000 / Minute, Burst 5".parse(),
            Ok(Rate::new(1000, Duration::from_secs(60)).burst(5))
        );
        for wrong in [
            "",
            "10",
            "10/",
            "0/s",
            "10/0s",
            "-1/s",
            "1.5/s",
            "1,000/s",
            "1/week",
            "1000/month",
            "5/s burst 2 rolling",
            "1/s burst 0",
            "1/9999day",
        ] {
            assert_eq!(wrong.parse::<Rate>(), Err(ParseRateError), "{wrong}");
        }
    }
}
