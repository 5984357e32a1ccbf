//! The Prometheus text format, as far as gauges need it. The crates that parse it either refuse the
//! colons in engines' names, or are not under a permissive licence.

/// A metric's name and labels. Values keep their escapes, which is enough to compare them.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Series<'a> {
    pub(super) name: &'a str,
    labels: Vec<(&'a str, &'a str)>,
}

impl<'a> Series<'a> {
    /// Reads `name{label="value",...}`, and returns it with what follows.
    pub(super) fn parse(text: &'a str) -> Option<(Self, &'a str)> {
        let (name, rest) = split_name(text);
        let mut series =
            Self { name: Some(name).filter(|name| !name.is_empty())?, labels: Vec::new() };
        let Some(mut rest) = rest.trim_start().strip_prefix('{') else {
            return Some((series, rest));
        };
        loop {
            if let Some(after) = rest.trim_start().strip_prefix('}') {
                return Some((series, after));
            }
            let (label, after) = split_name(rest);
            let quoted = after.trim_start().strip_prefix('=')?.trim_start().strip_prefix('"')?;
            let (value, after) = split_at_closing_quote(quoted)?;
            series.labels.push((label, value));
            rest = after.trim_start().strip_prefix(',').unwrap_or(after);
        }
    }

    /// As in Prometheus, a missing label is an empty one.
    pub(super) fn label(&self, name: &str) -> &'a str {
        self.labels.iter().find(|(label, _)| *label == name).map_or("", |(_, value)| value)
    }

    /// Whether `other` has this name and at least these labels.
    pub(super) fn selects(&self, other: &Series<'_>) -> bool {
        self.name == other.name
            && self.labels.iter().all(|&(name, value)| other.label(name) == value)
    }
}

/// A line's series and value. A timestamp or an exemplar may follow.
pub(super) fn sample(line: &str) -> Option<(Series<'_>, f64)> {
    let (series, rest) = Series::parse(line)?;
    Some((series, rest.split_whitespace().next()?.parse().ok()?))
}

/// The name that `text` starts with, which is empty for a comment, and what follows it.
pub(super) fn split_name(text: &str) -> (&str, &str) {
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let is_past_name = |c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':';
    text.split_at(text.find(is_past_name).unwrap_or(text.len()))
}

/// Whether the page has a metric whose name starts with `prefix`, even one that is only described.
pub(super) fn has_prefix(page: &str, prefix: &str) -> bool {
    page.lines().any(|line| {
        let line = line.trim_start().trim_start_matches("# HELP").trim_start_matches("# TYPE");
        split_name(line).0.starts_with(prefix)
    })
}

fn split_at_closing_quote(text: &str) -> Option<(&str, &str)> {
    let mut escaped = false;
    let end = text.find(|c| {
        let is_end = c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        is_end
    })?;
    Some((&text[..end], &text[end + 1..]))
}
