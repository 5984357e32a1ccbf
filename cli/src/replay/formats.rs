//! The rows of a log in CSV or JSON Lines.

use std::collections::BTreeMap;

use csv::{ReaderBuilder, StringRecord, Trim};
use serde_json::Value;
use tower::BoxError;

use super::columns::{Layout, Mapping, Row};

/// How many lines are searched for a header, and for the keys of JSON.
const HEADER_LINES: usize = 20;
const KEY_LINES: usize = 1000;

/// Passes each row to `add`, and returns the layout that it found.
pub fn read(text: &str, mappings: &[Mapping], add: impl FnMut(Row)) -> Result<Layout, BoxError> {
    match text.lines().find(|line| has_content(line)).unwrap_or_default().trim() {
        first if first.starts_with('{') => read_json_lines(text, mappings, add),
        first if first == "[" || first.starts_with("[{") => {
            Err("it is a JSON array, but must have one object on each line".into())
        }
        _ => read_csv(text, mappings, add),
    }
}

fn has_content(line: &str) -> bool {
    let line = line.trim();
    !(line.is_empty() || ["#", "//", "```"].iter().any(|mark| line.starts_with(mark)))
}

fn reader(text: &str, separator: u8) -> csv::Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    builder.from_reader(text.as_bytes())
}

/// Tries each separator on the first lines. The error is that of the likeliest header.
fn find_header(text: &str, mappings: &[Mapping]) -> Result<(u8, StringRecord, Layout), String> {
    let mut likeliest = (0, String::from("it is empty"));
    for &separator in b",;\t| " {
        for header in reader(text, separator).into_records().take(HEADER_LINES).flatten() {
            // Spaces also separate the words of a title.
            let likelihood = if separator == b' ' { header.len().min(2) } else { header.len() };
            match Layout::new(header.iter().map(Into::into).collect(), mappings, separator != b',')
            {
                Ok(layout) => return Ok((separator, header, layout)),
                Err(error) if likelihood > likeliest.0 => likeliest = (likelihood, error),
                Err(_) => {}
            }
        }
    }
    Err(likeliest.1)
}

fn read_csv(
    text: &str,
    mappings: &[Mapping],
    mut add: impl FnMut(Row),
) -> Result<Layout, BoxError> {
    let (separator, header, layout) = find_header(text, mappings)?;
    let (mut reader, mut row, mut is_past_header) =
        (reader(text, separator), StringRecord::new(), false);
    while reader.read_record(&mut row)? {
        // Logs that were joined together repeat their header.
        let is_header = row == header;
        let is_comment = row.len() == 1 && row[0].starts_with('#');
        if is_past_header && !is_header && !is_comment && row.iter().any(|cell| !cell.is_empty()) {
            let line = || {
                let rest = &text[row.position().map_or(0, |position| position.byte() as usize)..];
                1 + text[..text.len() - rest.trim_start_matches('\n').len()].matches('\n').count()
            };
            let parsed = match row.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
                true => {
                    Err(format!("it has {} cells, but the header has {}", row.len(), header.len()))
                }
                false => layout.parse(|column| row.get(column).unwrap_or_default()),
            };
            add(parsed.map_err(|problem| format!("line {}: {problem}", line()))?);
        }
        is_past_header |= is_header;
    }
    Ok(layout)
}

/// Adds the dotted path of each value within `value`, with its JSON pointer.
fn find_paths(value: &Value, path: &str, pointer: &str, found: &mut BTreeMap<String, String>) {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => (0..).map(|index: usize| index.to_string()).zip(items).collect(),
        _ => return drop(found.insert(path[1..].to_owned(), pointer.to_owned())),
    };
    for (key, child) in children {
        let escaped = key.replace('~', "~0").replace('/', "~1");
        find_paths(child, &format!("{path}.{key}"), &format!("{pointer}/{escaped}"), found);
    }
}

fn read_json_lines(
    text: &str,
    mappings: &[Mapping],
    mut add: impl FnMut(Row),
) -> Result<Layout, BoxError> {
    let objects = || {
        let lines = (1..).zip(text.lines()).filter(|(_, line)| has_content(line));
        lines.map(|(number, line): (usize, _)| match serde_json::from_str(line) {
            Ok(object) => Ok((number, Value::Object(object))),
            Err(error) => Err(format!("line {number} is not one JSON object: {error}")),
        })
    };
    let mut paths = BTreeMap::new();
    for object in objects().take(KEY_LINES) {
        find_paths(&object?.1, "", "", &mut paths);
    }
    let (names, pointers): (Vec<_>, Vec<_>) = paths.into_iter().unzip();
    let mut cells = vec![String::new(); names.len()];
    let layout = Layout::new(names, mappings, false)?;
    for object in objects() {
        let (number, object) = object?;
        for column in layout.used() {
            cells[column] = match object.pointer(&pointers[column]) {
                Some(Value::String(text)) => text.trim().to_owned(),
                None | Some(Value::Null) => String::new(),
                Some(other) => other.to_string(),
            };
        }
        add(layout
            .parse(|column| &cells[column])
            .map_err(|problem| format!("line {number}: {problem}"))?);
    }
    Ok(layout)
}
