//! Reads request logs, as servers write them and as spreadsheets save them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tower::BoxError;
use tower_fair_admission::{Class, Ticket};
use unicode_normalization::UnicodeNormalization;

use super::columns::{LONGEST, Mapping, Row};
use super::formats;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    /// Since the first request.
    pub at: Duration,
    /// An index into `Trace::tenants`.
    pub tenant: usize,
    pub hold: Duration,
    pub tokens: Option<u64>,
    pub class: Class,
    /// These three are indices into `Trace::labels`.
    pub tier: Option<usize>,
    pub subtenant: Option<usize>,
    pub target: Option<usize>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    /// These two are sorted, so that the order of rows makes no difference.
    pub tenants: Vec<String>,
    pub labels: Vec<String>,
    /// In the order of arrival. Never empty.
    pub requests: Vec<Request>,
}

impl Trace {
    pub fn ticket(&self, request: &Request) -> Ticket {
        let label = |index: Option<usize>| index.map(|index| &self.labels[index]).into_iter();
        let ticket = Ticket::new(&self.tenants[request.tenant]).class(request.class);
        label(request.subtenant)
            .fold(label(request.tier).fold(ticket, Ticket::tier), Ticket::subtenant)
    }

    /// Pairs of tenants that differ only in case or Unicode form, and so are probably one.
    pub fn lookalikes(&self) -> Vec<[&str; 2]> {
        let mut seen = HashMap::new();
        let pairs = self.tenants.iter().filter_map(|name| {
            let folded = name.nfkc().collect::<String>().to_lowercase();
            Some([seen.insert(folded, name.as_str())?, name])
        });
        pairs.collect()
    }
}

/// Numbers names in the order in which they appear.
#[derive(Default)]
struct Names(HashMap<String, usize>);

impl Names {
    fn id(&mut self, name: &str) -> usize {
        let next = self.0.len();
        self.0.get(name).copied().unwrap_or_else(|| *self.0.entry(name.to_owned()).or_insert(next))
    }

    /// The names in order, and for each id its position among them.
    fn sort(self) -> (Vec<String>, Vec<usize>) {
        let mut names = Vec::from_iter(self.0);
        names.sort();
        let mut ranks = vec![0; names.len()];
        names.iter().enumerate().for_each(|(rank, &(_, id))| ranks[id] = rank);
        (names.into_iter().map(|(name, _)| name).collect(), ranks)
    }
}

#[derive(Default)]
struct Reader {
    tenants: Names,
    labels: Names,
    requests: Vec<Request>,
}

impl Reader {
    fn read(&mut self, file: &Path, mappings: &[Mapping]) -> Result<(), BoxError> {
        let bytes = std::fs::read(file)?;
        let (mut text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed {
            text = encoding_rs::WINDOWS_1252.decode(&bytes).0;
        }
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let (whole_file, before) =
            (file.file_stem().unwrap_or_default().to_string_lossy(), self.requests.len());
        let layout = formats::read(
            &text,
            mappings,
            |Row { at, hold, tokens, class, tenant, tier, subtenant, target }| {
                let tenant = self.tenants.id(tenant.unwrap_or(&whole_file));
                let [tier, subtenant, target] = [tier, subtenant, target.as_deref()]
                    .map(|name| name.map(|name| self.labels.id(name)));
                self.requests.push(Request {
                    at,
                    tenant,
                    hold,
                    tokens,
                    class,
                    tier,
                    subtenant,
                    target,
                });
            },
        )?;
        if !layout.has_tenant() {
            eprintln!("note: {} has no `tenant` column, so it is one tenant", file.display());
        }
        if self.requests.len() == before { Err("it has no requests".into()) } else { Ok(()) }
    }
}

pub fn read(files: &[PathBuf], mappings: &[Mapping]) -> Result<Trace, BoxError> {
    let mut reader = Reader::default();
    for file in files {
        reader.read(file, mappings).map_err(|error| format!("{}: {error}", file.display()))?;
    }
    let ((tenants, tenant_ranks), (labels, label_ranks)) =
        (reader.tenants.sort(), reader.labels.sort());
    let mut requests = reader.requests;
    let start = requests.iter().map(|request| request.at).min().unwrap_or_default();
    for request in &mut requests {
        (request.at, request.tenant) = (request.at - start, tenant_ranks[request.tenant]);
        for label in
            request.tier.iter_mut().chain(&mut request.subtenant).chain(&mut request.target)
        {
            *label = label_ranks[*label];
        }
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
    Ok(Trace { tenants, labels, requests })
}
