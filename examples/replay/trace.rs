//! Reads request logs, as servers write them and as spreadsheets save them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use csv::{ReaderBuilder, StringRecord, Trim};
use tower::BoxError;

/// A log of tokens has no durations, so they are modelled: 5,000 tokens a second in, and 40 out.
const SECONDS_PER_TOKEN: (f64, f64) = (0.0002, 0.025);
/// An output token costs as much as two input tokens.
const OUTPUT_PRICE: f64 = 2.0;
/// Beyond this, a time is probably in the wrong unit, and the clock cannot hold it.
const LONGEST: Duration = Duration::from_secs(20 * 365 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    /// Since the first request.
    pub at: Duration,
    /// An index into `Trace::tenants`.
    pub tenant: usize,
    pub hold: Duration,
    pub tokens: Option<u64>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    /// Sorted, so that the order of rows makes no difference.
    pub tenants: Vec<String>,
    /// In the order of arrival. Never empty.
    pub requests: Vec<Request>,
}

pub fn read(files: &[PathBuf]) -> Result<Trace, BoxError> {
    let (mut ids, mut requests) = (HashMap::new(), Vec::new());
    for file in files {
        read_file(file, &mut ids, &mut requests)
            .map_err(|error| format!("{}: {error}", file.display()))?;
    }
    let mut tenants: Vec<(String, usize)> = ids.into_iter().collect();
    tenants.sort();
    let mut ranks = vec![0; tenants.len()];
    tenants.iter().enumerate().for_each(|(rank, &(_, id))| ranks[id] = rank);
    let start = requests.iter().map(|request| request.at).min().unwrap_or_default();
    for request in &mut requests {
        (request.at, request.tenant) = (request.at - start, ranks[request.tenant]);
    }
    requests.sort_unstable();
    if requests.last().is_some_and(|last| last.at > LONGEST) {
        return Err(
            "the requests span over 20 years; times must all be seconds, or all dates".into()
        );
    }
    if requests.iter().any(|request| request.tokens.is_some() != requests[0].tokens.is_some()) {
        return Err(
            "some logs have tokens and some have none, so their service cannot be compared".into(),
        );
    }
    Ok(Trace { tenants: tenants.into_iter().map(|(name, _)| name).collect(), requests })
}

fn read_file(
    file: &Path,
    ids: &mut HashMap<String, usize>,
    requests: &mut Vec<Request>,
) -> Result<(), BoxError> {
    let bytes = std::fs::read(file)?;
    let (mut text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        text = encoding_rs::WINDOWS_1252.decode(&bytes).0;
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let layout = Layout::find(&text).ok_or(
        "no header found in the first 20 lines; it must name a `time`, and either a `duration` or `input_tokens` and `output_tokens`",
    )?;
    let whole_file = file.file_stem().unwrap_or_default().to_string_lossy();
    if layout.tenant.is_none() {
        eprintln!("note: {} has no `tenant` column, so it is one tenant", file.display());
    }
    let (mut reader, mut row, before) =
        (reader(&text, layout.separator), StringRecord::new(), requests.len());
    let mut is_past_header = false;
    while reader.read_record(&mut row)? {
        // Logs that were joined together repeat their header.
        let is_header = row == layout.header;
        let is_comment = row.len() == 1 && row[0].starts_with('#');
        if is_past_header && !is_header && !is_comment && row.iter().any(|cell| !cell.is_empty()) {
            let line = || {
                let rest = &text[row.position().map_or(0, |position| position.byte() as usize)..];
                1 + text[..text.len() - rest.trim_start_matches('\n').len()].matches('\n').count()
            };
            let (tenant, mut request) =
                layout.parse(&row).map_err(|problem| format!("line {}: {problem}", line()))?;
            let tenant = tenant.unwrap_or(&whole_file);
            request.tenant = ids.get(tenant).copied().unwrap_or(ids.len());
            if request.tenant == ids.len() {
                ids.insert(tenant.to_owned(), request.tenant);
            }
            requests.push(request);
        }
        is_past_header |= is_header;
    }
    if requests.len() == before { Err("it has no requests".into()) } else { Ok(()) }
}

fn reader(text: &str, separator: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes())
}

/// Which column holds what. A time column comes with the seconds in one of its units.
struct Layout {
    separator: u8,
    header: StringRecord,
    time: (usize, f64),
    tenant: Option<usize>,
    duration: Option<(usize, f64)>,
    tokens: Option<(usize, usize)>,
}

impl Layout {
    fn find(text: &str) -> Option<Self> {
        let headers = |separator| {
            reader(text, separator)
                .into_records()
                .take(20)
                .flatten()
                .map(move |row| (separator, row))
        };
        b",;\t| "
            .iter()
            .copied()
            .flat_map(headers)
            .find_map(|(separator, row)| Self::of(separator, row))
    }

    fn of(separator: u8, header: StringRecord) -> Option<Self> {
        let names: Vec<_> = header
            .iter()
            .map(|name| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), ""))
            .collect();
        let column = |wanted: &[&str]| {
            wanted.iter().find_map(|wanted| names.iter().position(|name| name == wanted))
        };
        let timed = |stems: &[&str]| {
            let units = [("", 1.0), ("s", 1.0), ("seconds", 1.0), ("ms", 1e-3)];
            stems.iter().find_map(|stem| {
                units.iter().find_map(|(suffix, unit)| {
                    Some((column(&[&format!("{stem}{suffix}")])?, *unit))
                })
            })
        };
        let tokens = column(&["inputtokens", "contexttokens", "prompttokens"]).zip(column(&[
            "outputtokens",
            "generatedtokens",
            "completiontokens",
        ]));
        let (time, duration) = (timed(&["time", "timestamp"])?, timed(&["duration"]));
        let tenant = column(&["tenant", "tenantid"]);
        (tokens.is_some() || duration.is_some()).then_some(Self {
            separator,
            header,
            time,
            tenant,
            duration,
            tokens,
        })
    }

    fn parse<'a>(&self, row: &'a StringRecord) -> Result<(Option<&'a str>, Request), String> {
        if row.iter().skip(self.header.len()).any(|cell| !cell.is_empty()) {
            return Err(format!(
                "it has {} cells, but the header has {}",
                row.len(),
                self.header.len()
            ));
        }
        let cell = |column: usize| {
            row.get(column)
                .filter(|cell| !cell.is_empty())
                .ok_or_else(|| format!("`{}` is missing", &self.header[column]))
        };
        let wrong = |column: usize, allowed: &str| {
            format!("`{}` is {:?}, but must be {allowed}", &self.header[column], &row[column])
        };
        let seconds = |(column, unit): (usize, f64)| {
            Ok::<_, String>(
                self.number(cell(column)?)
                    .and_then(|number| Duration::try_from_secs_f64(number * unit).ok()),
            )
        };

        let date = || {
            humantime::parse_rfc3339_weak(&row[self.time.0]).ok()?.duration_since(UNIX_EPOCH).ok()
        };
        let at = seconds(self.time)?.or_else(date).ok_or_else(|| {
            wrong(self.time.0, "seconds, or a UTC date such as 2024-01-31 12:00:00.5")
        })?;
        let count = |column| {
            let text = cell(column)?;
            // `1.200` may be 1,200 tokens, so only a plain `.0` may follow the digits.
            text.strip_suffix(".0")
                .unwrap_or(text)
                .parse::<u32>()
                .map(f64::from)
                .map_err(|_| wrong(column, "a whole number, in digits only"))
        };
        let tokens = self
            .tokens
            .map(|(input, output)| Ok::<_, String>((count(input)?, count(output)?)))
            .transpose()?;
        let hold = match (self.duration, tokens) {
            (Some(column), _) => {
                let hold =
                    seconds(column)?.or_else(|| humantime::parse_duration(&row[column.0]).ok());
                hold.filter(|&hold| hold < LONGEST).ok_or_else(|| {
                    wrong(column.0, "seconds, 0 or more, or a duration such as 250ms")
                })?
            }
            (None, tokens) => Duration::from_secs_f64(tokens.map_or(0.0, |(input, output)| {
                input * SECONDS_PER_TOKEN.0 + output * SECONDS_PER_TOKEN.1
            })),
        };
        let tokens = tokens.map(|(input, output)| (input + OUTPUT_PRICE * output) as u64);
        Ok((self.tenant.map(cell).transpose()?, Request { at, tenant: 0, hold, tokens }))
    }

    /// Where commas do not separate cells, they are decimal marks.
    fn number(&self, text: &str) -> Option<f64> {
        text.parse()
            .ok()
            .or_else(|| text.replacen(',', ".", 1).parse().ok().filter(|_| self.separator != b','))
    }
}
