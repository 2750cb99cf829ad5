//! Expressions, from the text to the value.

use proptest::prelude::*;

use super::*;

/// The value of an expression over some fixed counts. `faults` is never counted.
fn value(expression: &str) -> Option<f64> {
    let selection = Resolver::default().choose("cs", &format!("x={expression}"), &[]).unwrap();
    let counts = [("cs", 0), ("cycles", 200), ("instructions", 300), ("cache-misses", 6)];
    selection.value_by_name("x", &counts)
}

fn with_catalog(metrics: &[(String, String)]) -> Result<Resolver> {
    let entry =
        |(name, text): &(_, _)| serde_json::json!({ "MetricName": name, "MetricExpr": text });
    let dir =
        folder(&[&format!("m.json={}", serde_json::Value::from_iter(metrics.iter().map(entry)))]);
    resolver_at(dir.path(), None, &[dir.path().join("m.json")])
}

#[test]
fn operators_bind_as_in_perf() {
    for (expression, expected) in [
        ("1 + 2 * 3 - 4 / 8", 6.5),
        ("instructions - cycles - 1", 99.0),
        ("cycles / 2 * 3 % 7", 6.0),
        ("-cycles * -2 + 1e2", 500.0),
        ("1 + 1 > 1 & 2 < 1 + 2", 1.0),
        ("1 | 1 ^ 1", 1.0),
        ("1 ^ 1 & 0", 1.0),
        ("1 if cs else 2 if cycles > 100. else 3", 2.0),
        ("min(cycles, 7) + MAX(cs, 1) + d_ratio(cycles, cs)", 8.0),
        ("cache-misses/duration_time + cpu_time", 4.0),
        ("ipc + cpi * 3 + mpki", 23.5),
        ("has_event(cs) + has_event(nothing) + source_count(cs)", 2.0),
    ] {
        assert_close(value(expression), expected, expression);
    }
}

#[test]
fn what_is_undefined_is_absent() {
    let uncounted = ["0 * faults", "max(faults, 1)", "1 if faults else 1", "d_ratio(faults, cs)"];
    for expression in
        uncounted.into_iter().chain(["cycles / cs", "1 / (1 / cs)", "cycles % cs", "NaN"])
    {
        assert_eq!(value(expression), None, "{expression}");
    }
}

#[test]
fn named_events_replace_the_defaults_and_metrics_add_what_they_need() {
    let check = |events, metrics, expected: [&[&str]; 2]| {
        let selection = Resolver::default().choose(events, metrics, &[]).unwrap();
        let metrics = selection.metrics.iter().map(|metric| metric.name.as_str()).collect();
        assert_eq!([selection.event_names(), metrics], expected);
    };
    check("", "", [&["cycles", "instructions", "cache-misses"], &["ipc", "mpki"]]);
    check("cs, faults,cs", "", [&["cs", "faults"], &[]]);
    check("cpu-cycles", "cpi", [&["cpu-cycles", "instructions"], &["ipc", "cpi"]]);
    check("cycles:u,instructions", "", [&["cycles:u", "instructions"], &[]]);
    check("cs/name=n/", "a=b*2,b=n if 1 else faults", [&["n"], &["a", "b"]]);
}

#[test]
fn mistakes_are_named() {
    let error = |metrics| {
        Resolver::default().choose("", metrics, &[]).err().unwrap().replace("--metric: ", "")
    };
    assert_eq!(error("mkpi"), "unknown metric `mkpi`; did you mean `mpki`?");
    assert_eq!(error("cs"), "unknown metric `cs`; it is an event, so use -e");
    assert_eq!(
        error("x=cache-mises"),
        "in `x`: unknown event `cache-mises`; did you mean `cache-misses`?"
    );
    assert_eq!(error("x=#smt"), "in `x`: unknown constant `#smt`");
    assert_eq!(error("x=cs +"), "in `x`: expected a name or a number at the end");
    assert_eq!(error("x=1,x=2"), "two different metrics are called `x`");
    assert_eq!(error("a=b,b=1+c,c=b"), "in `a`: `b` is defined in a cycle: b -> c -> b");
    assert_eq!(error("a=a"), "in `a`: `a` is defined in a cycle: a -> a");
    let many: Vec<_> = (0..257).map(|code| format!("r{code:x}")).collect();
    assert!(
        Resolver::default()
            .choose(&many.join(","), "", &[])
            .err()
            .unwrap()
            .ends_with("at most 256 events can be counted")
    );
}

#[test]
fn a_catalogue_s_metric_that_is_circular_too_deep_or_explosive_is_refused() {
    let chain = |length: usize, step: fn(usize) -> String| {
        let links = (1..=length).map(|n| (format!("m{n}"), step(n - 1)));
        links.chain([("m0".into(), "cs".into())]).collect::<Vec<_>>()
    };
    let error = |metrics: Vec<_>, name| {
        with_catalog(&metrics).unwrap().choose("", name, &[]).err().unwrap()
    };
    let circle = chain(3, |n| format!("m{}", if n == 0 { 3 } else { n }));
    let listed = with_catalog(&circle).unwrap().list(&|name, _| name == "m2").unwrap();
    assert!(listed[0].unavailable.as_ref().unwrap().contains("cycle"));
    assert!(
        error(circle, "m1").ends_with("m.json: `m1` is defined in a cycle: m1 -> m3 -> m2 -> m1")
    );
    assert!(error(chain(201, |n| format!("m{n}")), "m201").ends_with("is nested over 200 deep"));
    assert!(error(chain(60, |n| format!("m{n} + m{n}")), "m60").ends_with("over 100000 operands"));

    let deepest =
        with_catalog(&chain(200, |n| format!("m{n} + 1"))).unwrap().choose("cs", "m200", &[]);
    assert_eq!(deepest.unwrap().value_by_name("m200", &[("cs", 1)]), Some(201.0));
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn perf_s_metrics_keep_their_scale_and_see_one_package() {
    let resolver = resolver("skylakex", &[tree()]);
    let metrics = "TopdownL1,memory_bandwidth_read,uncore_frequency,own=cas_count_read";
    let selection = resolver.choose("cs", metrics, &[]).unwrap();
    assert_eq!(selection.metric("tma_retiring").unit, "%");
    let value = |name, count| selection.value(name, |_| Some(count));
    // Two slots a cycle, and all of the core as it is always alone.
    assert_close(value("tma_retiring", 9), 25.0, "retiring");
    // Lines of 64 bytes in two seconds; the ticks of two boxes.
    assert_close(value("memory_bandwidth_read", 1_000_000), 32.0, "MB/s");
    assert_close(value("uncore_frequency", 8 * SECOND), 2.0, "GHz");
    assert_close(value("own", 16384), 1.0, "MiB");
    assert!(resolver.choose("", "x=cas_count_read/cs", &[]).err().unwrap().contains("it mixes"));
    assert!(resolver.choose("", "x=msr/tsc", &[]).err().unwrap().ends_with("write `msr@event@`"));
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn each_of_a_model_s_metrics_compiles_or_says_what_is_missing() {
    let tree = tree();
    for model in ["sapphirerapids", "alderlake", "amdzen4", "s390"] {
        let listed = resolver(model, std::slice::from_ref(&tree)).list(&|_, _| true).unwrap();
        let metrics: Vec<_> = listed.iter().filter(|entry| entry.kind == "metric").collect();
        let reasons: Vec<_> =
            metrics.iter().filter_map(|metric| metric.unavailable.as_ref()).collect();
        // The sysfs roots have only some of each model's PMUs, and no root tells a frequency.
        let excuses =
            ["has no PMU", "no formula", "msr/smi", "#SYSTEM_TSC_FREQ", "latency", "it mixes"];
        let unexcused: Vec<_> = reasons
            .iter()
            .filter(|why| !excuses.iter().any(|excuse| why.contains(excuse)))
            .collect();
        assert!(
            unexcused.is_empty() && reasons.len() < metrics.len() / 2,
            "{model}: {unexcused:#?}"
        );
    }
}

/// An expression with no more brackets than it needs, its precedence, and its value.
fn arithmetic() -> impl Strategy<Value = (String, u8, f64)> {
    let number = (0..9_u8).prop_map(|n| (n.to_string(), 3, f64::from(n)));
    let leaf = prop_oneof![number, Just(("cache-misses".to_owned(), 3, 6.0))];
    leaf.prop_recursive(5, 30, 2, |inner| {
        (inner.clone(), 0..3_usize, inner).prop_map(|(left, op, right)| {
            let (sign, rank, value) = [
                ('+', 1, left.2 + right.2),
                ('-', 1, left.2 - right.2),
                ('*', 2, left.2 * right.2),
            ][op];
            let side = |(text, own, _), least| if own < least { format!("({text})") } else { text };
            (format!("{}{sign}{}", side(left, rank), side(right, rank + 1)), rank, value)
        })
    })
}

proptest! {
    #![proptest_config(cgmeter_testing::seeded())]

    #[test]
    fn any_arithmetic_comes_out_right((text, _, expected) in arithmetic()) {
        prop_assert_eq!(value(&text), Some(expected));
    }

    #[test]
    fn any_request_is_met_or_refused_in_words(
        events in r"(cs|r1|cpu|name|[{},/:=uW1é]){0,8}",
        metrics in r"x=(cs|x|ipc|cpu|#slots|has_event\(|:R| if | else |[-/(),@=1é\\]){0,8}",
    ) {
        match Resolver::default().choose(&events, "", &[]).and(Resolver::default().choose("", &metrics, &[])) {
            Ok(selection) => prop_assert!(selection.value("x", |_| Some(1)).is_none_or(f64::is_finite)),
            Err(message) => prop_assert!(message.starts_with("--")),
        }
    }
}
