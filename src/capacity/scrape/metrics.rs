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
    /// The part of `waiting` that does not wait for room.
    deferred: Vec<String>,
    /// The requests that the engine has accepted, of which those that do not run are waiting too.
    active: Vec<String>,
    /// Whether `waiting` needs nothing added from `active`.
    waiting_is_whole: bool,
    /// Whether ranks of tensor and pipeline parallelism report copies of a figure, which must not be added.
    has_ranks: bool,
    /// If set, the counts are left out until traffic sets them, and this prefix tells the engine.
    starts_without_counts: Option<&'static str>,
}

fn owned(selectors: &[&str]) -> Vec<String> {
    selectors.iter().map(|&text| text.to_owned()).collect()
}

impl Names {
    fn of(selectors: [&[&str]; 4]) -> Self {
        let [running, waiting, kv_cache_use, limit] = selectors.map(owned);
        Self { running, waiting, kv_cache_use, limit, ..Self::default() }
    }

    fn vllm(prefix: &str) -> Self {
        let named = |names: &[&str]| names.iter().map(|name| format!("{prefix}{name}")).collect();
        Self {
            running: named(&["num_requests_running"]),
            waiting: named(&["num_requests_waiting"]),
            deferred: named(&[r#"num_requests_waiting_by_reason{reason="deferred"}"#]),
            kv_cache_use: named(&["kv_cache_usage_perc", "gpu_cache_usage_perc"]),
            ..Self::default()
        }
    }

    fn known() -> Vec<Self> {
        // Ray adds a prefix, and its later versions replace the colon.
        let vllm = ["vllm:", "ray_vllm:", "ray_vllm_"].map(Self::vllm);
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
            &["trtllm_num_scheduled_requests", "trtllm_num_requests_running"],
            &["trtllm_num_requests_waiting"],
            &["trtllm_kv_cache_utilization"],
            &["trtllm_max_num_active_requests"],
        ]);
        let others = [
            Self { has_ranks: true, ..sglang },
            llama_cpp,
            // Older versions have no `waiting`, so it is worked out from `active`.
            Self {
                active: owned(&[r#"nv_trt_llm_request_metrics{request_type="active"}"#]),
                waiting_is_whole: true,
                ..triton
            },
            Self { active: owned(&["trtllm_num_requests_running"]), ..trtllm_serve },
            Self { starts_without_counts: Some("tgi_"), ..tgi },
        ];
        vllm.into_iter().chain(others).collect()
    }

    /// `None` if the page is not this engine's.
    fn report(&self, page: &str) -> Result<Option<EngineReport>, ScrapeError> {
        let count = |selectors, parts| {
            let values = self.values(page, selectors, parts, Garbage::IsAnError)?;
            Ok((!values.is_empty()).then(|| values.iter().sum::<f64>().round() as usize))
        };
        // Each pipeline rank runs a micro-batch of its own, and reports the whole queue.
        let running = count(&self.running, &["dp_rank", "pp_rank"])?;
        let count = |selectors| count(selectors, &["dp_rank"]);
        let unscheduled = count(&self.active)?
            .zip(running)
            .map(|(active, running)| active.saturating_sub(running));
        let waiting = match (count(&self.waiting)?, unscheduled) {
            (Some(waiting), Some(more)) if !self.waiting_is_whole => Some(waiting + more),
            (waiting, unscheduled) => waiting.or(unscheduled),
        };
        let (running, waiting) = match (running, waiting, self.starts_without_counts) {
            (Some(running), Some(waiting), _) => (running, waiting),
            (running, waiting, Some(prefix)) if text::has_prefix(page, prefix) => {
                (running.unwrap_or(0), waiting.unwrap_or(0))
            }
            (None, None, _) => return Ok(None),
            (None, ..) => return Err(missing(&self.running)),
            (_, None, _) => return Err(missing(&self.waiting)),
        };
        let deferred = count(&self.deferred)?.unwrap_or(0).min(waiting);
        let report =
            EngineReport::new().running(running).waiting(waiting - deferred).deferred(deferred);
        let report = report.limit(count(&self.limit)?.unwrap_or(0));
        let used = self.values(page, &self.kv_cache_use, &["dp_rank"], Garbage::IsSkipped)?;
        // The mean of none is NaN, which the report ignores.
        Ok(Some(report.kv_cache_use(used.iter().sum::<f64>() / used.len() as f64)))
    }

    /// The value of each part of the engine. Where it has ranks, the labels in `parts` tell the parts apart.
    fn values(
        &self,
        page: &str,
        selectors: &[String],
        parts: &[&str],
        garbage: Garbage,
    ) -> Result<Vec<f64>, ScrapeError> {
        for (selector, _) in selectors.iter().filter_map(|selector| Series::parse(selector)) {
            let mut values = BTreeMap::new();
            let lines = page.lines().zip(1usize..);
            for (line, number) in
                lines.filter(|(line, _)| text::split_name(line).0 == selector.name)
            {
                let (series, value) = match text::sample(line) {
                    Some((series, _)) if !selector.selects(&series) => continue,
                    Some(sample @ (_, 0.0..=MOST_REQUESTS)) => sample,
                    _ if garbage == Garbage::IsSkipped => continue,
                    _ => return Err(garbled(number, &selector)),
                };
                let part = match self.has_ranks {
                    true => parts.iter().map(|label| series.label(label)).collect(),
                    false => vec![line],
                };
                values.entry(part).and_modify(|most| *most = value.max(*most)).or_insert(value);
            }
            if !values.is_empty() {
                return Ok(values.into_values().collect());
            }
        }
        Ok(Vec::new())
    }
}

/// What becomes of a value that is not a number in range.
#[derive(Clone, Copy, PartialEq)]
enum Garbage {
    IsAnError,
    IsSkipped,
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
    /// If the running or waiting count is missing, or the line of a count cannot be read. A KV figure that
    /// cannot be read is left out.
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
