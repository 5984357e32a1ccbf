//! A tenant's rates as the headers of draft-ietf-httpapi-ratelimit-headers.

use http::HeaderMap;

use crate::rate::Measure;
use crate::scheduler::Quota;

/// Writes a tenant's quotas into a response's headers.
pub(crate) type WriteQuotas = fn(&[Quota], &mut HeaderMap);

/// A window is whole seconds, so a shorter one is scaled up to a second.
pub(super) fn write(quotas: &[Quota], headers: &mut HeaderMap) {
    // A structured field's integer has at most 15 digits.
    let integer = |number: u128| number.min(999_999_999_999_999);
    for (index, &Quota { measure, rate, remaining, more_in, .. }) in quotas.iter().enumerate() {
        let (stem, unit) =
            if measure == Measure::Requests { ("requests", "") } else { ("cost", r#";qu="cost""#) };
        let name = match quotas[..index].iter().filter(|quota| quota.measure == measure).count() {
            0 => stem.to_owned(),
            earlier => format!("{stem}-{}", earlier + 1),
        };
        let window = rate.per.as_nanos().div_ceil(1_000_000_000);
        let quota = integer(u128::from(rate.amount) * window * 1_000_000_000 / rate.per.as_nanos());
        let (remaining, reset) =
            (integer(remaining.into()), more_in.as_nanos().div_ceil(1_000_000_000));
        for (header, value) in [
            ("ratelimit-policy", format!(r#""{name}";q={quota};w={window}{unit}"#)),
            ("ratelimit", format!(r#""{name}";r={remaining};t={reset}"#)),
        ] {
            value.try_into().into_iter().for_each(|value| _ = headers.append(header, value));
        }
    }
}
