//! Policy files.

#[path = "support/mod.rs"]
mod support;

use std::time::Duration;

use support::{for_all, secs};
use tower_fair_admission::{
    Admission, Charge, Class, Fallback, PartitionPolicy, Policy, PolicyError, ProfilePolicy,
    TenantPolicy,
};

/// Every key of version 1. This text must read the same in every release: add to it, never edit it.
const VERSION_1: &str = r#"version = 1
name = "api"
charge = "cost"
other_weight = 0.1
default_partition = "z"
refuse_unknown_partitions = true
capacity = 7
queue_budget = "unlimited"
max_queued_requests_per_tenant = 5
queue_timeout = "250ms"
class_queue_timeout = { bulk = "never" }
starvation_threshold = "1m 30s"
class_starvation_threshold = { interactive = "2s" }
promotion_share = 0.25
displacement = false
max_tracked_tenants = 100
fallback = "keep_last"
reserved_slots = { system = 1 }
reserved_share = { interactive = 0.5 }
headroom = 2
preemption = "interactive"
idle_timeout = "30s"
observe = false
group = { g = 2.0 }
default_tenant = { max_queued = 3 }
[partition.z]
[partition.a]
capacity = 9
fallback = 4
preemption = "off"
[tier.free]
max_in_flight = 2
max_class = "interactive"
[tenant."北京"]
weight = 2.0
group = "g"
blocked = true
[profile.p]
tenant_weight = { t = 4.0 }
group_weight = { g = 5.0 }
"#;

fn version_1() -> Policy {
    let policy = Policy::builder()
        .name("api")
        .charge(Charge::Cost)
        .other_weight(0.1)
        .refuse_unknown_partitions(true)
        .queue_budget(usize::MAX)
        .max_queued_requests_per_tenant(5)
        .queue_timeout(secs(0.25))
        .class_queue_timeout(Class::Bulk, Duration::MAX)
        .starvation_threshold(secs(90.0))
        .class_starvation_threshold(Class::Interactive, secs(2.0))
        .promotion_share(0.25)
        .displacement(false)
        .max_tracked_tenants(100)
        .fallback(Fallback::KeepLast)
        .reserved_slots(Class::System, 1)
        .reserved_share(Class::Interactive, 0.5)
        .headroom(2)
        .preemption(Class::Interactive)
        .idle_timeout(secs(30.0))
        .group("g", 2.0)
        .default_tenant(TenantPolicy::new().max_queued(3))
        .partition("z", PartitionPolicy::new(7))
        .partition("a", PartitionPolicy::new(9).fallback(Fallback::Ceiling(4)).preemption(None))
        .tier("free", TenantPolicy::new().max_in_flight(2).max_class(Class::Interactive))
        .tenant("北京", TenantPolicy::new().weight(2.0).group("g").blocked(true))
        .profile("p", ProfilePolicy::new().tenant_weight("t", 4.0).group_weight("g", 5.0));
    policy.build().unwrap()
}

fn file(bytes: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Policy, PolicyError> {
    Policy::load(file(bytes))
}

#[test]
fn every_key_means_what_its_builder_method_does() {
    assert_eq!(Policy::from_toml(VERSION_1), Ok(version_1()));
}

#[test]
fn a_file_as_people_save_it_gives_the_same_policy() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{VERSION_1}").encode_utf16().flat_map(unit).collect::<Vec<_>>()
    };
    let edits = [
        ("\n", "\r\n"),
        ("interactive", "Interactive"),
        (".0", ""),
        ("= 7", "= 7.0"),
        ("keep_last", "KeepLast"),
        ("250ms", " 0.25 S "),
        ("1m ", "1M "),
    ];
    let edited = edits.map(|(from, to)| VERSION_1.replace(from, to).into_bytes());
    for bytes in edited.into_iter().chain([
        format!("\u{feff}{VERSION_1}").into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ]) {
        assert_eq!(load(bytes), Ok(version_1()));
    }
}

#[test]
fn each_mistake_is_named_with_its_key_its_line_and_what_is_allowed() {
    for (from, to, field, allowed) in [
        ("version = 1", "version = 2", "version", "the only version"),
        ("headroom", "headrom", "headrom", "`headroom`"),
        ("headroom = 2", "headroom = -2", "headroom", "a whole number"),
        ("headroom = 2", "headroom = 2.5", "headroom", "a whole number"),
        ("\"250ms\"", "250", "queue_timeout", "with its unit"),
        ("\"250ms\"", "\"250\"", "queue_timeout", "with its unit"),
        ("\"250ms\"", "250ms", "", "queue_timeout = 250ms"),
        ("observe = false", "observe = \"no\"", "observe", "a boolean"),
        ("{ bulk =", "{ batch =", "class_queue_timeout.batch", "\"bulk\""),
        ("{ system = 1", "{ system = 1, System = 2", "reserved_slots", "twice"),
        ("{ interactive = 0.5", "{ Interactive = 1.5", "reserved_share.interactive", "from 0 to 1"),
        ("= \"z\"", "= \"y\"", "default_partition", "a declared partition"),
        ("capacity = 9", "charge = \"cost\"", "partition.\"a\".charge", "`capacity`"),
        ("max_in_flight = 2", "max_in_flight = 0", "tier.\"free\".max_in_flight", "above zero"),
        ("\nweight = 2.0", "\nweight = 0", "tenant.\"北京\".weight", "from 0.000001"),
        ("\nweight = 2.0", "\nweight = \"2\"", "tenant.\"北京\".weight", "without quotes"),
        ("group = \"g\"", "group = \"h\"", "tenant.\"北京\".group", "a declared group"),
        ("t = 4.0", "t = nan", "profile.\"p\".tenant_weight.\"t\"", "from 0.000001"),
        ("[partition.a]", "[partition.z]", "", "duplicate"),
    ] {
        let line = VERSION_1[..VERSION_1.find(from).unwrap() + 1].matches('\n').count() + 1;
        let error = Policy::from_toml(&VERSION_1.replacen(from, to, 1)).unwrap_err();
        let message = error.to_string();
        assert_eq!((error.field(), error.line()), (field, Some(line)), "{message}");
        assert!(
            message.starts_with(&format!("line {line}: "))
                && message.contains(field)
                && message.contains(allowed),
            "{message}"
        );
    }
    for (missing, field, line) in [
        ("version = 1", "version", None),
        ("default_partition = \"z\"", "default_partition", None),
        ("capacity = 7", "partition.\"z\".capacity", Some(26)),
    ] {
        let error = Policy::from_toml(&VERSION_1.replacen(missing, "", 1)).unwrap_err();
        assert_eq!((error.field(), error.line()), (field, line));
    }
}

#[test]
fn unreadable_files_say_why() {
    assert!(
        Policy::load("no/such/policy.toml")
            .unwrap_err()
            .to_string()
            .contains("no/such/policy.toml")
    );
    assert_eq!(
        load(b"version = 1\n[tenant.'m\xfcnchen']").unwrap_err().to_string(),
        "line 2: the text is not UTF-8; save the file as UTF-8"
    );
    let padded = |bytes| format!("version = 1\ncapacity = 1\n#{}", " ".repeat(bytes));
    assert!(load(padded((16 << 20) - 26)).is_ok());
    assert!(load(padded((16 << 20) - 25)).unwrap_err().to_string().contains("16 MiB"));
}

#[test]
fn no_damage_to_a_file_causes_a_panic_or_an_error_without_words() {
    for_all(
        (0..VERSION_1.len(), 0..20usize, proptest::collection::vec(proptest::num::u8::ANY, 0..4)),
        |(at, cut, noise)| {
            let mut bytes = VERSION_1.as_bytes().to_vec();
            bytes.splice(at..(at + cut).min(VERSION_1.len()), noise);
            assert!(load(bytes).err().is_none_or(|error| error.to_string().len() > 10));
        },
    );
}

#[test]
fn a_policy_can_be_part_of_another_configuration_in_any_format() {
    #[derive(serde::Deserialize)]
    struct Config {
        admission: Policy,
    }
    let nested = format!("port = 80\n[admission]\n{}", VERSION_1.replace("\n[", "\n[admission."));
    assert_eq!(toml::from_str::<Config>(&nested).unwrap().admission, version_1());
    let json = format!(r#"{{"admission": {}}}"#, serde_json::to_string(&version_1()).unwrap());
    assert_eq!(serde_json::from_str::<Config>(&json).unwrap().admission, version_1());
}

#[test]
fn an_effective_policy_reads_back_equal() {
    for text in [
        VERSION_1,
        include_str!("../examples/policy.toml"),
        "version = 1\ncapacity = 3\ngroup = { least = 1e-6 }",
    ] {
        let printed = toml::to_string(&Policy::load(file(text)).unwrap()).unwrap();
        assert!(printed.contains("promotion_share = "));
        assert_eq!(Policy::from_toml(&printed).unwrap(), Policy::from_toml(text).unwrap());
    }
}

#[test]
fn a_bad_reload_keeps_the_running_policy() {
    let admission = Admission::new(Policy::builder().capacity(1).build().unwrap());
    let capacity_after = |text: &str| {
        (admission.reload(file(text)).is_ok(), admission.snapshot().partitions()[0].capacity())
    };
    assert_eq!(capacity_after("version = 1\ncapacity = 2"), (true, 2));
    for bad in
        ["", "version = 1\ncapacity = 3\ntypo = 1", "version = 1\ncapacity = 3\ncharge = 'cost'"]
    {
        assert_eq!(capacity_after(bad), (false, 2));
    }
}

#[test]
fn a_broken_line_is_quoted_without_its_control_characters() {
    let error = Policy::from_toml("version = 1\rcapacity = \u{1b}[2J").unwrap_err().to_string();
    assert!(error.contains("capacity") && !error.contains(char::is_control), "{error:?}");
}

#[test]
fn rates_are_read_and_written_and_a_wrong_one_is_named() {
    use tower_fair_admission::{Rate, TenantPolicy};
    let per = |amount, seconds| Rate::new(amount, std::time::Duration::from_secs(seconds));
    let text = "version = 1\ncost_rate = \"600/min\"\n[tier.free]\nrequest_rate = [\"10/s burst 3\", \"1000000/day\"]\nreject_over_rate = true\n";
    let free =
        TenantPolicy::new().request_rate(per(10, 1).burst(3)).request_rate(per(1_000_000, 86_400));
    let policy = Policy::builder()
        .cost_rate(per(600, 60))
        .tier("free", free.reject_over_rate(true))
        .build()
        .unwrap();
    assert_eq!(Policy::from_toml(text).unwrap(), policy);
    assert_eq!(Policy::from_toml(&toml::to_string(&policy).unwrap()).unwrap(), policy);
    for (good, bad, field, line) in [
        ("\"600/min\"", "\"0/min\"", "cost_rate", 2),
        ("\"600/min\"", "600", "cost_rate", 2),
        ("1000000/day", "5/0s", "request_rate", 4),
    ] {
        let error = Policy::from_toml(&text.replace(good, bad)).unwrap_err();
        assert!(
            error.field().ends_with(field) && error.to_string().contains("\"600/min\""),
            "{error}"
        );
        assert_eq!(error.line(), Some(line));
    }
}
