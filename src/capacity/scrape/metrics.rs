//! Which gauges make up a report, and how their series are put together.

use std::collections::BTreeMap;

use super::ScrapeError;
use super::text::{self, Series};
use crate::capacity::EngineReport;

/// A count above this is taken for garbage, which must not raise the ceiling of a whole partition.
const MOST_REQUESTS: f64 = 1e6;

/// One engine's selectors. Of several for one figure the first that matches is used, never their sum.
#[derive(Clone, Debug, Default)]
struct Names {
    running: Vec<String>,
    waiting: Vec<String>,
    kv_cache_use: Vec<String>,
    limit: Vec<String>,
    /// If set, series that agree in this label are copies of one figure, and must not be added.
    copies_within: Option<&'static str>,
    /// Whether a count is left out until traffic first sets it.
    starts_without_counts: bool,
}

impl Names {
    fn of(selectors: [&[&str]; 4]) -> Self {
        let [running, waiting, kv_cache_use, limit] =
            selectors.map(|selectors| selectors.iter().map(|&text| text.to_owned()).collect());
        Self { running, waiting, kv_cache_use, limit, ..Self::default() }
    }

    fn known() -> Vec<Self> {
        let vllm = Self::of([
            &["vllm:num_requests_running"],
            &["vllm:num_requests_waiting"],
            &["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"],
            &[],
        ]);
        // An empty priority is the total, which the others split.
        let sglang = Self::of([
            &[r#"sglang:num_running_reqs{priority=""}"#, r#"sglang_num_running_reqs{priority=""}"#],
            &[r#"sglang:num_queue_reqs{priority=""}"#, r#"sglang_num_queue_reqs{priority=""}"#],
            &["sglang:token_usage", "sglang_token_usage"],
            &[],
        ]);
        let llama_cpp = Self::of([
            &["llamacpp:requests_processing"],
            &["llamacpp:requests_deferred"],
            &["llamacpp:kv_cache_usage_ratio"],
            &[],
        ]);
        let tgi = Self::of([&["tgi_batch_current_size"], &["tgi_queue_size"], &[], &[]]);
        let triton = Self::of([
            &[r#"nv_trt_llm_request_metrics{request_type="scheduled"}"#],
            &[r#"nv_trt_llm_request_metrics{request_type="waiting"}"#],
            &[r#"nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"}"#],
            &[r#"nv_trt_llm_request_metrics{request_type="max"}"#],
        ]);
        let trtllm_serve = Self::of([
            &["trtllm_num_requests_running"],
            &["trtllm_num_requests_waiting"],
            &["trtllm_kv_cache_utilization"],
            &["trtllm_max_num_active_requests"],
        ]);
        let sglang = Self { copies_within: Some("dp_rank"), ..sglang };
        let tgi = Self { starts_without_counts: true, ..tgi };
        vec![vllm, sglang, llama_cpp, tgi, triton, trtllm_serve]
    }

    /// `None` if the page is not this engine's.
    fn report(&self, page: &str) -> Result<Option<EngineReport>, ScrapeError> {
        let count = |selectors| {
            let values = self.values(page, selectors)?;
            Ok((!values.is_empty()).then(|| values.iter().sum::<f64>().round() as usize))
        };
        let (running, waiting) = match (count(&self.running)?, count(&self.waiting)?) {
            (None, None) => return Ok(None),
            (None, _) if !self.starts_without_counts => return Err(missing(&self.running)),
            (_, None) if !self.starts_without_counts => return Err(missing(&self.waiting)),
            (running, waiting) => (running.unwrap_or(0), waiting.unwrap_or(0)),
        };
        let kv_cache_use = self.values(page, &self.kv_cache_use)?;
        let report = EngineReport::new().running(running).waiting(waiting);
        let report = report.limit(count(&self.limit)?.unwrap_or(0));
        // The mean of none is NaN, which the report ignores.
        Ok(Some(report.kv_cache_use(kv_cache_use.iter().sum::<f64>() / kv_cache_use.len() as f64)))
    }

    /// The value of each part of the engine, such as a data-parallel rank.
    fn values(&self, page: &str, selectors: &[String]) -> Result<Vec<f64>, ScrapeError> {
        for (selector, _) in selectors.iter().filter_map(|selector| Series::parse(selector)) {
            let mut parts = BTreeMap::new();
            let lines = page.lines().zip(1usize..);
            for (line, number) in
                lines.filter(|(line, _)| text::split_name(line).0 == selector.name)
            {
                let (series, value) =
                    text::sample(line).ok_or_else(|| garbled(number, &selector))?;
                if !selector.selects(&series) {
                    continue;
                }
                if !(0.0..=MOST_REQUESTS).contains(&value) {
                    return Err(garbled(number, &selector));
                }
                let part = self.copies_within.map_or(line, |label| series.label(label));
                parts.entry(part).and_modify(|most| *most = value.max(*most)).or_insert(value);
            }
            if !parts.is_empty() {
                return Ok(parts.into_values().collect());
            }
        }
        Ok(Vec::new())
    }
}

fn missing(selectors: &[String]) -> ScrapeError {
    ScrapeError::new("missing", format!("the page has no `{}`", selectors.join("` or `")))
}

fn garbled(line: usize, selector: &Series<'_>) -> ScrapeError {
    let name = selector.name;
    ScrapeError::new(
        "garbled",
        format!("line {line}: `{name}` has no value from 0 to {MOST_REQUESTS}"),
    )
}

/// Turns a page of Prometheus metrics into an [`EngineReport`]. Needs the `scrape` feature.
///
/// The default knows vLLM, SGLang, llama.cpp, TGI and TensorRT-LLM, and tells them apart by itself.
///
/// ```
/// use tower_fair_admission::capacity::{EngineMetrics, EngineReport};
///
/// let metrics = EngineMetrics::named(r#"jobs{state="running"}"#, r#"jobs{state="queued"}"#)?;
/// let report = metrics.parse("jobs{state=\"running\"} 7\njobs{state=\"queued\"} 2\n")?;
/// assert_eq!(report, EngineReport::new().running(7).waiting(2));
/// # Ok::<(), tower_fair_admission::capacity::ScrapeError>(())
/// ```
#[derive(Clone, Debug)]
pub struct EngineMetrics {
    /// Never empty.
    engines: Vec<Names>,
}

impl Default for EngineMetrics {
    fn default() -> Self {
        Self { engines: Names::known() }
    }
}

impl EngineMetrics {
    /// Reads the gauges that you name, each as `name` or `name{label="value",...}`. Series that
    /// match are added up.
    ///
    /// # Errors
    ///
    /// If a selector is not of that form.
    pub fn named(running: &str, waiting: &str) -> Result<Self, ScrapeError> {
        let (running, waiting) = (selector(running)?, selector(waiting)?);
        Ok(Self { engines: vec![Names { running, waiting, ..Names::default() }] })
    }

    /// Names the gauge of KV-cache use, from 0 to 1. Series that match are averaged.
    ///
    /// # Errors
    ///
    /// As [`named`](Self::named).
    pub fn kv_cache_use_gauge(mut self, gauge: &str) -> Result<Self, ScrapeError> {
        let gauge = selector(gauge)?;
        self.engines.iter_mut().for_each(|names| names.kv_cache_use = gauge.clone());
        Ok(self)
    }

    /// Names the gauge of the most that the engine will run at once.
    ///
    /// # Errors
    ///
    /// As [`named`](Self::named).
    pub fn limit_gauge(mut self, gauge: &str) -> Result<Self, ScrapeError> {
        let gauge = selector(gauge)?;
        self.engines.iter_mut().for_each(|names| names.limit = gauge.clone());
        Ok(self)
    }

    /// Reads one replica's page. Lines of other metrics are not looked at.
    ///
    /// # Errors
    ///
    /// If the running or waiting count is missing, or a line that is needed cannot be read.
    pub fn parse(&self, page: &str) -> Result<EngineReport, ScrapeError> {
        let report = self.engines.iter().find_map(|names| names.report(page).transpose());
        report.unwrap_or_else(|| match self.engines.as_slice() {
            [names] => Err(missing(&names.running)),
            _ => Err(ScrapeError::new("missing", "the page has the gauges of no known engine")),
        })
    }
}

fn selector(text: &str) -> Result<Vec<String>, ScrapeError> {
    match Series::parse(text.trim_end()) {
        Some((_, "")) => Ok(vec![text.trim().to_owned()]),
        _ => {
            let message =
                format!(r#"{text:?} must be a metric's `name` or `name{{label="value"}}`"#);
            Err(ScrapeError::new("selector", message))
        }
    }
}
