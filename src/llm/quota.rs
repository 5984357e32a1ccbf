//! A tenant's rates as OpenAI's headers.

use http::{HeaderMap, HeaderName};

use crate::http::HttpAdmissionLayer;
use crate::rate::Measure;
use crate::scheduler::Quota;

impl<E, H> HttpAdmissionLayer<E, H> {
    /// Adds OpenAI's `x-ratelimit-limit-`, `-remaining-` and `-reset-` headers to each response, for
    /// `requests` and for `tokens`, which are the tenant's [cost rate](crate::TenantPolicy::cost_rate).
    /// They replace an upstream's own. Of several rates, the one with the least left is given.
    /// Needs the `llm` feature.
    pub fn openai_rate_limit_headers(self) -> Self {
        self.write_quotas(write)
    }
}

fn write(quotas: &[Quota], headers: &mut HeaderMap) {
    for (measure, unit) in [(Measure::Requests, "requests"), (Measure::Cost, "tokens")] {
        let tightest = quotas
            .iter()
            .filter(|quota| quota.measure == measure)
            .min_by_key(|quota| quota.remaining);
        let Some(Quota { rate, remaining, full_in, .. }) = tightest else { continue };
        let reset = format!("{}s", full_in.as_nanos().div_ceil(1_000_000) as f64 / 1000.0);
        for (name, value) in [
            ("limit", rate.amount.to_string()),
            ("remaining", remaining.to_string()),
            ("reset", reset),
        ] {
            if let (Ok(name), Ok(value)) =
                (HeaderName::try_from(format!("x-ratelimit-{name}-{unit}")), value.try_into())
            {
                headers.insert(name, value);
            }
        }
    }
}
