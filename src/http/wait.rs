//! How long an upstream's headers say to wait, in the forms that real APIs use.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::HeaderMap;

/// A reset beyond the first of these is a Unix time in seconds, and beyond the second in milliseconds.
const EPOCH_SECONDS: f64 = 1e9;
const EPOCH_MILLIS: f64 = 1e12;

pub(super) struct StatedWait<'a>(pub(super) &'a HeaderMap);

/// When one of the upstream's limits has room again.
struct Reset {
    after: Duration,
    /// It is `None` if the upstream does not say.
    remaining: Option<f64>,
    /// A limit in tokens can be too low for a request without being used up.
    counts_tokens: bool,
}

fn seconds(number: f64) -> Option<Duration> {
    let is_usable = number.is_finite() && number > 0.0;
    is_usable.then(|| Duration::try_from_secs_f64(number).unwrap_or(Duration::MAX))
}

impl StatedWait<'_> {
    fn text(&self, name: &str) -> Option<&str> {
        Some(self.0.get(name)?.to_str().ok()?.trim())
    }

    /// A time counts from the response's `Date`, if it has one.
    fn until(&self, time: SystemTime) -> Option<Duration> {
        let date = self.text("date").and_then(|text| httpdate::parse_http_date(text).ok());
        time.duration_since(date.unwrap_or_else(SystemTime::now)).ok().filter(|it| !it.is_zero())
    }

    /// The wait in a header that is meant for retries.
    pub(super) fn for_retry(&self) -> Option<Duration> {
        let number =
            |name, per_second: f64| seconds(self.text(name)?.parse::<f64>().ok()? / per_second);
        (number("grpc-retry-pushback-ms", 1000.0).or_else(|| number("retry-after-ms", 1000.0)))
            .or_else(|| number("retry-after", 1.0))
            .or_else(|| self.until(httpdate::parse_http_date(self.text("retry-after")?).ok()?))
    }

    /// The wait until every limit that is used up has room. For a response that `is_refusal` for a rate,
    /// a limit that is not known to have room will do too.
    pub(super) fn for_reset(&self, is_refusal: bool) -> Option<Duration> {
        let mut resets = Vec::new();
        for (name, value) in self.0 {
            let (name, Ok(value)) = (name.as_str(), value.to_str()) else { continue };
            if name == "ratelimit" {
                // The drafts before the eighth have one limit, and commas between its parameters.
                let is_list = value.contains(';');
                resets.extend(value.split(|c| is_list && c == ',').filter_map(read_item));
            } else if name.contains("reset")
                && (name.contains("ratelimit") || name.contains("rate-limit"))
            {
                let other = name.replace("reset-after", "reset").replace("reset", "remaining");
                let remaining = self.text(&other).and_then(|text| text.parse().ok());
                let counts_tokens = name.contains("tokens");
                resets.extend(self.read_time(value.trim()).map(|after| Reset {
                    after,
                    remaining,
                    counts_tokens,
                }));
            }
        }
        let spent = resets.iter().filter(|it| it.remaining.is_some_and(|left| left < 1.0));
        let unsure =
            resets.iter().filter(|it| is_refusal && (it.remaining.is_none() || it.counts_tokens));
        spent.map(|it| it.after).max().or_else(|| unsure.map(|it| it.after).min())
    }

    /// Seconds, a Unix time, a duration such as `6m0s`, or a date.
    fn read_time(&self, text: &str) -> Option<Duration> {
        let unix = |number| self.until(UNIX_EPOCH.checked_add(seconds(number)?)?);
        match text.parse::<f64>() {
            Ok(millis @ EPOCH_MILLIS..) => unix(millis / 1000.0),
            Ok(number @ EPOCH_SECONDS..) => unix(number),
            Ok(number) => seconds(number),
            Err(_) => {
                humantime::parse_duration(text).ok().filter(|it| !it.is_zero()).or_else(|| {
                    self.until(
                        humantime::parse_rfc3339(text)
                            .ok()
                            .or(httpdate::parse_http_date(text).ok())?,
                    )
                })
            }
        }
    }
}

/// One limit of the header `RateLimit`, such as `"requests";r=0;t=9`.
fn read_item(item: &str) -> Option<Reset> {
    let number = |names: [&str; 2]| {
        let mut pairs = item.split([';', ',']).filter_map(|pair| pair.trim().split_once('='));
        pairs.find(|(name, _)| names.contains(name))?.1.parse::<f64>().ok()
    };
    let after = seconds(number(["t", "reset"])?)?;
    Some(Reset {
        after,
        remaining: number(["r", "remaining"]),
        counts_tokens: item.contains("qu="),
    })
}
