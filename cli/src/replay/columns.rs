//! Which column of a log holds what, and how its cells become a request.

use std::time::{Duration, UNIX_EPOCH};

use clap::ValueEnum;
use tower_fair_admission::Class;

/// A log of tokens has no durations, so they are modelled: 5,000 tokens a second in, and 40 out.
const SECONDS_PER_TOKEN: (f64, f64) = (0.0002, 0.025);
/// An output token costs as much as two input tokens.
const OUTPUT_PRICE: f64 = 2.0;
/// Beyond this, a time is probably in the wrong unit, and the clock cannot hold it.
pub const LONGEST: Duration = Duration::from_secs(20 * 365 * 86_400);
/// The last word of a column's name, and the seconds in that unit.
const UNITS: [(&str, f64); 5] =
    [("s", 1.0), ("seconds", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Field {
    Time,
    End,
    Tenant,
    Duration,
    Class,
    Tier,
    Subtenant,
    Method,
    Path,
}

/// One `--column FIELD=NAME`.
#[derive(Clone, Debug)]
pub struct Mapping {
    field: Field,
    name: String,
}

impl std::str::FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (field, name) =
            text.split_once('=').ok_or("it must be FIELD=NAME, such as tenant=user_id")?;
        let field = Field::from_str(field.trim(), true).map_err(|_| {
            format!("the field is {field:?}, but must be time, end, tenant, duration, class, tier, subtenant, method or path")
        })?;
        Ok(Self { field, name: name.trim().to_owned() })
    }
}

/// One row of a log, as read.
pub struct Row<'a> {
    /// When the request arrived, counted from `LONGEST` before the log's zero.
    pub at: Duration,
    pub hold: Duration,
    pub tokens: Option<u64>,
    pub class: Class,
    pub tenant: Option<&'a str>,
    pub tier: Option<&'a str>,
    pub subtenant: Option<&'a str>,
    /// The method, a space, and the path without its query.
    pub target: Option<String>,
}

/// Positions in `names`. There is a time or an end, and a duration follows from the rest.
pub struct Layout {
    names: Vec<String>,
    /// Where commas do not separate cells, they are decimal marks.
    has_decimal_commas: bool,
    time: Option<usize>,
    end: Option<usize>,
    duration: Option<usize>,
    tokens: Option<(usize, usize)>,
    tenant: Option<usize>,
    class: Option<usize>,
    tier: Option<usize>,
    subtenant: Option<usize>,
    method: Option<usize>,
    path: Option<usize>,
}

fn plain(name: &str) -> String {
    name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// The cell may also be a whole URL, or a request line such as `GET /a?b HTTP/1.1`.
fn target(method: Option<&str>, cell: &str) -> String {
    let (first, rest) = cell.split_once(' ').filter(|(first, _)| !first.contains('/')).unzip();
    let path = rest
        .and_then(|it| it.split(' ').next())
        .unwrap_or(cell)
        .split(['?', '#'])
        .next()
        .unwrap_or_default();
    let after_host = path.split_once("://").filter(|_| !path.starts_with('/'));
    let path =
        after_host.map_or(path, |(_, rest)| rest.find('/').map_or("/", |start| &rest[start..]));
    format!("{} {path}", method.or(first).unwrap_or("GET").to_uppercase())
}

impl Layout {
    /// The error says what is missing, and lists the columns.
    pub fn new(
        names: Vec<String>,
        mappings: &[Mapping],
        has_decimal_commas: bool,
    ) -> Result<Self, String> {
        let missing = |what: &str| {
            let more = if names.len() > 60 { " and more" } else { "" };
            format!("{what}; the columns found are {:?}{more}", &names[..names.len().min(60)])
        };
        let plain_names: Vec<_> = names.iter().map(|name| plain(name)).collect();
        let position = |wanted: &str| plain_names.iter().position(|name| name == wanted);
        let mut mapped: Vec<(Field, usize)> = Vec::new();
        for Mapping { field, name } in mappings {
            let column =
                names.iter().position(|found| found == name).or_else(|| position(&plain(name)));
            mapped.push((
                *field,
                column.ok_or_else(|| missing(&format!("it has no column {name:?}")))?,
            ));
        }
        let given =
            |field| mapped.iter().rfind(|mapping| mapping.0 == field).map(|mapping| mapping.1);
        let known = |wanted: &str| {
            position(wanted).filter(|&at| mapped.iter().all(|mapping| mapping.1 != at))
        };
        let any = |wanted: &[&str]| wanted.iter().find_map(|name| known(name));
        let column = |field, wanted: &[&str]| given(field).or_else(|| any(wanted));
        let timed = |field, stems: &[&str]| {
            let with_unit =
                |stem| UNITS.iter().find_map(|(unit, _)| known(&format!("{stem}{unit}")));
            given(field)
                .or_else(|| stems.iter().find_map(|stem| known(stem).or_else(|| with_unit(stem))))
        };

        let (end, duration) = (timed(Field::End, &["end"]), timed(Field::Duration, &["duration"]));
        let tokens = any(&["inputtokens", "contexttokens", "prompttokens"]).zip(any(&[
            "outputtokens",
            "generatedtokens",
            "completiontokens",
        ]));
        // A column that is merely called `time` may be when the line was written.
        let time = match given(Field::End).and(duration) {
            Some(_) => given(Field::Time),
            None => timed(Field::Time, &["time", "timestamp"]),
        };
        if time.or(end).is_none() {
            return Err(missing("no header names a `time` or an `end`, so name one with --column"));
        }
        if duration.is_none() && tokens.is_none() && time.and(end).is_none() {
            return Err(missing(
                "no header names a `duration`, or `input_tokens` and `output_tokens`, so name one with --column",
            ));
        }
        Ok(Self {
            has_decimal_commas,
            time,
            end,
            duration,
            tokens,
            tenant: column(Field::Tenant, &["tenant", "tenantid"]),
            class: column(Field::Class, &["class"]),
            tier: column(Field::Tier, &["tier"]),
            subtenant: column(Field::Subtenant, &["subtenant"]),
            method: column(Field::Method, &["method", "requestmethod"]),
            path: column(Field::Path, &["path", "uri", "url", "requesturi"]),
            names,
        })
    }

    pub fn has_tenant(&self) -> bool {
        self.tenant.is_some()
    }

    /// The columns that `parse` reads.
    pub fn used(&self) -> impl Iterator<Item = usize> {
        let (input, output) = self.tokens.unzip();
        let Self { time, end, duration, tenant, class, tier, subtenant, method, path, .. } = *self;
        [time, end, duration, input, output, tenant, class, tier, subtenant, method, path]
            .into_iter()
            .flatten()
    }

    /// `cell` gives the text in a column, which is empty if there is none.
    pub fn parse<'a>(&self, cell: impl Fn(usize) -> &'a str) -> Result<Row<'a>, String> {
        let optional = |column: Option<usize>| column.map(&cell).filter(|text| !text.is_empty());
        let required = |column| {
            optional(Some(column)).ok_or_else(|| format!("`{}` is missing", self.names[column]))
        };
        let wrong = |column: usize, allowed: &str| {
            format!("`{}` is {:?}, but must be {allowed}", self.names[column], cell(column))
        };
        let instant = |column| {
            let text = required(column)?;
            let date = || humantime::parse_rfc3339_weak(text).ok()?.duration_since(UNIX_EPOCH).ok();
            let at =
                self.seconds(column, text).or_else(date).and_then(|at| at.checked_add(LONGEST));
            at.ok_or_else(|| wrong(column, "seconds, or a UTC date such as 2024-01-31 12:00:00.5"))
        };
        let count = |column| {
            let text = required(column)?;
            // `1.200` may be 1,200 tokens, so only a plain `.0` may follow the digits.
            let count = text.strip_suffix(".0").unwrap_or(text).parse::<u32>();
            count.map(f64::from).map_err(|_| wrong(column, "a whole number, in digits only"))
        };

        let time = self.time.map(instant).transpose()?;
        let tokens = self
            .tokens
            .map(|(input, output)| Ok::<_, String>((count(input)?, count(output)?)))
            .transpose()?;
        let hold = match (self.duration, time.zip(self.end)) {
            (Some(column), _) => {
                let text = required(column)?;
                let hold =
                    self.seconds(column, text).or_else(|| humantime::parse_duration(text).ok());
                let hold = hold.filter(|&hold| hold < LONGEST);
                hold.ok_or_else(|| {
                    wrong(column, "seconds, 0 or more, or a duration such as 250ms")
                })?
            }
            (None, Some((time, end))) => {
                let hold = instant(end)?.checked_sub(time).filter(|&hold| hold < LONGEST);
                hold.ok_or_else(|| wrong(end, "after the request's time, and in the same form"))?
            }
            (None, None) => Duration::from_secs_f64(tokens.map_or(0.0, |(input, output)| {
                input * SECONDS_PER_TOKEN.0 + output * SECONDS_PER_TOKEN.1
            })),
        };
        let at = match (time, self.end) {
            (None, Some(end)) => instant(end)? - hold,
            _ => time.unwrap_or_default(),
        };
        let class = match self.class.zip(optional(self.class)) {
            Some((column, text)) => {
                text.parse().map_err(|_| wrong(column, "bulk, default, interactive or system"))?
            }
            None => Class::Default,
        };
        Ok(Row {
            at,
            hold,
            class,
            tokens: tokens.map(|(input, output)| (input + OUTPUT_PRICE * output) as u64),
            tenant: self.tenant.map(required).transpose()?,
            tier: optional(self.tier),
            subtenant: optional(self.subtenant),
            target: optional(self.path).map(|path| target(optional(self.method), path)),
        })
    }

    /// A number, in the unit that the column's name ends with.
    fn seconds(&self, column: usize, text: &str) -> Option<Duration> {
        let with_comma =
            || text.replacen(',', ".", 1).parse().ok().filter(|_| self.has_decimal_commas);
        let number: f64 = text.parse().ok().or_else(with_comma)?;
        let name = self.names[column].trim_end_matches([')', ']']);
        let is_in = |unit: &str| {
            name.get(name.len().saturating_sub(unit.len())..)
                .is_some_and(|end| end.eq_ignore_ascii_case(unit))
        };
        let unit = UNITS.iter().rfind(|(unit, _)| is_in(unit)).map_or(1.0, |&(_, seconds)| seconds);
        Duration::try_from_secs_f64(number * unit).ok()
    }
}
