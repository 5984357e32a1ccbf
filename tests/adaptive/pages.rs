//! Reading each engine's page of metrics.

use proptest::prelude::*;
use tower_fair_admission::capacity::{EngineController, EngineMetrics, EngineReport, Engines};

use crate::support::for_all;

fn read(page: &str) -> Result<EngineReport, String> {
    EngineMetrics::default().parse(page).map_err(|error| error.to_string())
}

fn report(running: usize, waiting: usize) -> EngineReport {
    EngineReport::new().running(running).waiting(waiting)
}

#[test]
fn vllm_adds_its_engines_and_neither_a_look_alike_nor_a_renamed_twin() {
    let counts = r#"
        # HELP vllm:num_requests_running Number of requests in model execution batches.
        vllm:num_requests_running{engine="0",model_name="m"} 10.0
        vllm:num_requests_running{engine="1",model_name="m"} 10.0
        vllm:num_requests_waiting{engine="0",model_name="m"} 3.0
        vllm:num_requests_waiting{engine="1",model_name="m"} 0.0
        vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 3.0
    "#;
    let new = "vllm:kv_cache_usage_perc{engine=\"0\"} 0.75\nvllm:kv_cache_usage_perc{engine=\"1\"} 0.25\n";
    let old = new.replace("kv_cache", "gpu_cache");
    for kv in [new, &old, &format!("{old}{new}")] {
        assert_eq!(read(&format!("{counts}{kv}")), Ok(report(20, 3).kv_cache_use(0.5)));
    }
}

#[test]
fn sglang_counts_each_data_parallel_rank_once_and_priorities_not_at_all() {
    let page = r#"
        sglang:num_running_reqs{dp_rank="0",tp_rank="0",priority=""} 8
        sglang:num_running_reqs{dp_rank="0",tp_rank="1",priority=""} 7
        sglang:num_running_reqs{dp_rank="1",tp_rank="0",priority=""} 5
        sglang:num_running_reqs{dp_rank="1",tp_rank="0",priority="3"} 50
        sglang:num_queue_reqs{tp_rank="0"} 2
        sglang:num_queue_reqs{tp_rank="1"} 2
        sglang:token_usage{dp_rank="0",tp_rank="0"} 0.5
        sglang:token_usage{dp_rank="0",tp_rank="1"} 0.5
        sglang:token_usage{dp_rank="1",tp_rank="0"} 1
    "#;
    let rewritten = page.replace("sglang:", "sglang_");
    for page in [page, &rewritten, &format!("{page}{rewritten}")] {
        assert_eq!(read(page), Ok(report(13, 2).kv_cache_use(0.75)));
    }
}

#[test]
fn llama_cpp_has_no_kv_gauge_any_more() {
    assert_eq!(read(include_str!("../captures/metrics-busy.txt")), Ok(report(2, 2)));
}

#[test]
fn tgi_leaves_out_a_gauge_that_traffic_has_not_set() {
    assert_eq!(read("tgi_batch_current_size 4\ntgi_queue_size 1\n"), Ok(report(4, 1)));
    assert_eq!(read("tgi_queue_size 1\n"), Ok(report(0, 1)));
}

#[test]
fn tensorrt_llm_is_read_under_triton_and_alone() {
    let triton = r#"
        nv_trt_llm_request_metrics{model="m",request_type="waiting",version="1"} 2
        nv_trt_llm_request_metrics{model="m",request_type="context",version="1"} 1
        nv_trt_llm_request_metrics{model="m",request_type="scheduled",version="1"} 30
        nv_trt_llm_request_metrics{model="m",request_type="active",version="1"} 32
        nv_trt_llm_request_metrics{model="m",request_type="max",version="1"} 64
        nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="max",model="m"} 6000000
        nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction",model="m"} 0.5
    "#;
    let alone = r#"
        trtllm_num_requests_running{dp_rank="0"} 20
        trtllm_num_requests_running{dp_rank="1"} 10
        trtllm_num_requests_waiting{dp_rank="0"} 2
        trtllm_kv_cache_utilization{dp_rank="0"} 5e-1
        trtllm_max_num_active_requests 64
    "#;
    for page in [triton, alone] {
        assert_eq!(read(page), Ok(report(30, 2).kv_cache_use(0.5).limit(64)));
    }
}

#[test]
fn a_page_that_cannot_be_trusted_is_an_error_that_names_the_cause() {
    let page =
        |running| format!("llamacpp:requests_deferred 0\nllamacpp:requests_processing{running}");
    for running in ["", " NaN", " +Inf", " -1", " 1e9", " two", "{a=\"1} 2", "{a} 2"] {
        let error = read(&page(running)).unwrap_err();
        assert!(
            error.starts_with("line 2: `llamacpp:requests_processing` has no value"),
            "{error}"
        );
    }
    assert_eq!(
        read(&page("_total 1")).unwrap_err(),
        "the page has no `llamacpp:requests_processing`"
    );
    assert_eq!(read("<html>").unwrap_err(), "the page has the gauges of no known engine");
    assert_eq!(read(&page(" 1\nother{broken\n")), Ok(report(1, 0)));
}

#[test]
fn users_can_name_the_gauges() {
    let named = EngineMetrics::named(r#" jobs{state = "on"} "#, "backlog").unwrap();
    let named = named.kv_cache_use_gauge("memory").unwrap().limit_gauge("most").unwrap();
    let page = "jobs{state=\"on\"} 3\njobs{state=\"off\"} 9\nbacklog 1\nmemory 0.25\nmost 4";
    assert_eq!(named.parse(page), Ok(report(3, 1).kv_cache_use(0.25).limit(4)));
    assert_eq!(
        named.parse("tgi_queue_size 1").unwrap_err().to_string(),
        r#"the page has no `jobs{state = "on"}`"#
    );
    for selector in ["", "a b", "a{b}", "a{b=c}", "a{b!=\"c\"}", "sum(a)"] {
        assert!(
            EngineMetrics::named(selector, "b")
                .unwrap_err()
                .to_string()
                .contains("must be a metric's")
        );
    }
}

#[test]
fn any_labels_order_and_line_endings_give_the_same_report() {
    let series = prop::collection::vec((0..1000usize, 0..1000usize, ".*"), 1..5);
    let layout =
        (prop::sample::select(vec!["\n", "\r\n", " 1700000000000\n", "\n\n# EOF\n"]), any::<u64>());
    for_all((series, layout), |(series, (ending, seed))| {
        let mut lines = Vec::new();
        for (engine, (running, waiting, model)) in series.iter().enumerate() {
            let model = model.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            for (name, value) in
                [("running", running), ("waiting", waiting), ("waiting_by_reason", waiting)]
            {
                lines.push(format!(r#"vllm:num_requests_{name}{{model_name="{model}",engine="{engine}",}} {value:e}{ending}"#));
            }
        }
        fastrand::Rng::with_seed(seed).shuffle(&mut lines);
        let (running, waiting) =
            series.iter().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        assert_eq!(read(&format!("\u{feff}{}", lines.concat())), Ok(report(running, waiting)));
    });
}

#[test]
fn garbage_beside_a_good_page_changes_nothing_or_is_an_error() {
    let garbage = r#"(tgi_queue_size|sglang:num_queue_reqs|[{}",=\\ \n]|[0-9a-z]|\PC){0,40}"#;
    for_all(prop::collection::vec(garbage, 20), |lines| {
        for line in lines {
            let page =
                format!("{line}\nllamacpp:requests_processing 2\nllamacpp:requests_deferred 1");
            assert!(
                read(&page).map_or(line.contains("sglang"), |read| read == report(2, 1)),
                "{page}"
            );
            assert!(
                read(&format!("tgi_queue_size{line}"))
                    .map_or_else(|error| !error.is_empty(), |read| read.running(0) == read)
            );
        }
    });
}

#[test]
fn vllm_is_read_under_ray_and_without_a_kv_figure_that_is_nan() {
    let page = "ray_vllm:num_requests_running{a=\"b\"} 4\nray_vllm:num_requests_waiting 1\nray_vllm:gpu_cache_usage_perc NaN";
    assert_eq!(read(page), Ok(report(4, 1)));
    assert_eq!(
        read(&page.replace("NaN", "0.5").replace(':', "_")),
        Ok(report(4, 1).kv_cache_use(0.5))
    );
}

#[test]
fn an_older_triton_has_no_waiting_series_and_a_new_tgi_no_counts() {
    let triton = r#"
        nv_trt_llm_request_metrics{request_type="scheduled"} 30
        nv_trt_llm_request_metrics{request_type="active"} 32
    "#;
    assert_eq!(read(triton), Ok(report(30, 2)));
    assert_eq!(read("tgi_request_count 0"), Ok(report(0, 0)));
}

#[tokio::test(start_paused = true)]
async fn each_engines_way_of_counting_gives_its_right_ceiling() {
    let vllm = r#"
        vllm:num_requests_running 27
        vllm:num_requests_waiting 146
        vllm:num_requests_waiting_by_reason{reason="capacity"} 0
        vllm:num_requests_waiting_by_reason{reason="deferred"} 146
        vllm:kv_cache_usage_perc 0.2
    "#;
    let trtllm = "trtllm_num_requests_running 506\ntrtllm_num_scheduled_requests 32\ntrtllm_num_requests_waiting 0";
    let rank = |rank| {
        format!(
            "sglang:num_running_reqs{{pp_rank=\"{rank}\"}} 16\nsglang:num_queue_reqs{{pp_rank=\"{rank}\"}} 9\n"
        )
    };
    for (page, ceiling) in [(vllm, 201), (trtllm, 33), (&[0, 1, 2, 3].map(rank).concat(), 65)] {
        let engines = Engines::new();
        let admission = crate::controlled(EngineController::new(engines.clone()));
        for _ in 0..20 {
            engines.report("engine", read(page).unwrap());
            tokio::time::sleep(crate::support::secs(0.5)).await;
        }
        assert_eq!(crate::decided(&admission).0, ceiling, "{page}");
    }
}
