//! Gives an error both its key and its line, from whichever of the two it has.

use std::ops::Range;

use toml::de::{DeTable, DeValue};

use crate::policy::PolicyError;

/// The tables whose keys are users' names, which paths put in quotes.
const NAMED: [&str; 7] =
    ["partition", "tenant", "tier", "group", "profile", "tenant_weight", "group_weight"];

struct Entry {
    path: String,
    key: Range<usize>,
    value: Range<usize>,
}

fn entries(text: &str) -> Vec<Entry> {
    fn walk(table: &DeTable<'_>, prefix: &str, are_names: bool, entries: &mut Vec<Entry>) {
        for (key, value) in table {
            let name: &str = key.get_ref();
            let path = if are_names {
                format!("{prefix}{name:?}")
            } else {
                format!("{prefix}{}", name.escape_debug())
            };
            entries.push(Entry { path: path.clone(), key: key.span(), value: value.span() });
            for item in value.get_ref().as_array().into_iter().flatten() {
                entries.push(Entry { path: path.clone(), key: key.span(), value: item.span() });
            }
            if let DeValue::Table(inner) = value.get_ref() {
                walk(inner, &format!("{path}."), !are_names && NAMED.contains(&name), entries);
            }
        }
    }
    let mut entries = Vec::new();
    if let Ok(table) = DeTable::parse(text) {
        walk(table.get_ref(), "", false, &mut entries);
    }
    entries
}

pub(super) fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

pub(super) fn syntax_or_type(text: &str, error: &toml::de::Error) -> PolicyError {
    let span = error.span();
    let line = span.as_ref().map(|span| line_at(text.as_bytes(), span.start));
    let is_at_fault = |entry: &Entry| {
        [&entry.key, &entry.value].into_iter().any(|part| Some(part) == span.as_ref())
    };
    let field =
        entries(text).into_iter().rfind(is_at_fault).map(|entry| entry.path).unwrap_or_default();
    let message = match line.and_then(|line| text.lines().nth(line - 1)) {
        _ if !field.is_empty() => format!("`{field}`: {}", error.message()),
        // Broken syntax leaves no keys to name, so show the line.
        Some(source) if span != Some(0..0) => {
            let source = source.trim().replace(char::is_control, " ");
            format!("{}, in `{source:.80}`", error.message())
        }
        _ => error.message().to_owned(),
    };
    PolicyError { field, message, line }
}

pub(super) fn value(text: &str, error: PolicyError) -> PolicyError {
    let entries = entries(text);
    let exact = entries.iter().find(|entry| entry.path == error.field);
    // A class in a path is in lower case, however the file spells it.
    let entry = exact
        .or_else(|| entries.iter().find(|entry| entry.path.eq_ignore_ascii_case(&error.field)));
    // A key that is missing is blamed on its table.
    let entry = entry.or_else(|| {
        entries.iter().find(|entry| {
            Some(&*entry.path) == error.field.rsplit_once('.').map(|(table, _)| table)
        })
    });
    PolicyError { line: entry.map(|entry| line_at(text.as_bytes(), entry.key.start)), ..error }
}
