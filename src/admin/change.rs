//! The body of a request to change an override.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::policy::Override;
use crate::rate::Rate;

pub(super) struct Change {
    pub(super) tenant: String,
    /// `None` lifts the override.
    pub(super) order: Option<Override>,
}

/// The fields are read as any value first, because serde does not name one of the wrong type.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
struct Setting {
    tenant: Value,
    max_in_flight: Value,
    expires_in_seconds: Value,
    evict_queued: Value,
    request_rate: Value,
    cost_rate: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
struct Removal {
    tenant: Value,
}

impl Change {
    pub(super) fn setting(body: &[u8]) -> Result<Self, String> {
        let Setting {
            tenant,
            max_in_flight,
            expires_in_seconds,
            evict_queued,
            request_rate,
            cost_rate,
        } = parse(body)?;
        let tenant = tenant_of(&tenant)?;
        let rate = |name, value: &Value| {
            (!value.is_null())
                .then(|| field(name, value, Rate::ALLOWED, |value| value.as_str()?.parse().ok()))
                .transpose()
        };
        let (request_rate, cost_rate) =
            (rate("request_rate", &request_rate)?, rate("cost_rate", &cost_rate)?);
        let mut order = Override { request_rate, cost_rate, ..Override::unlimited() };
        if !max_in_flight.is_null() || request_rate.or(cost_rate).is_none() {
            let read = |value: &Value| u32::try_from(value.as_u64()?).ok();
            order.max_in_flight = field(
                "max_in_flight",
                &max_in_flight,
                "a whole number; 0 blocks the tenant",
                read,
            )?;
        }
        if !expires_in_seconds.is_null() {
            let read = |value: &Value| {
                Duration::try_from_secs_f64(value.as_f64()?).ok().filter(|time| !time.is_zero())
            };
            order = order.expires_in(field(
                "expires_in_seconds",
                &expires_in_seconds,
                "a number above zero",
                read,
            )?);
        }
        if !evict_queued.is_null()
            && field("evict_queued", &evict_queued, "true or false", Value::as_bool)?
        {
            order = order.evict_queued();
        }
        Ok(Self { tenant, order: Some(order) })
    }

    pub(super) fn removal(body: &[u8]) -> Result<Self, String> {
        let Removal { tenant } = parse(body)?;
        Ok(Self { tenant: tenant_of(&tenant)?, order: None })
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    // A file that a Windows editor saved starts with a byte order mark.
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    // serde would take an array for the fields in order.
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err("the body must be a JSON object in UTF-8".into());
    }
    serde_json::from_slice(body).map_err(|error| error.to_string())
}

fn tenant_of(value: &Value) -> Result<String, String> {
    field("tenant", value, "a string that is not empty", |value| {
        value.as_str().filter(|name| !name.is_empty()).map(str::to_owned)
    })
}

fn field<T>(
    name: &str,
    value: &Value,
    allowed: &str,
    read: impl FnOnce(&Value) -> Option<T>,
) -> Result<T, String> {
    read(value).ok_or_else(|| match value {
        Value::Null => format!("`{name}` is missing, and must be {allowed}"),
        _ => format!("`{name}` is {value}, but must be {allowed}"),
    })
}
