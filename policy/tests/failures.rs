//! Records of failures, as Slurm prints them and people save them.

use ckpt_policy::plan::History;

const JOBS: &str = "JobID|JobName|State|Start|End|NodeList
7|größe|NODE_FAIL|2026-03-01T00:00:00|2026-03-01T10:00:00|n[01-02]
7.batch|batch|CANCELLED|2026-03-01T00:00:00|2026-03-01T10:00:00|n01
7.0|solver|NODE_FAIL|2026-03-01T00:00:00|2026-03-01T10:00:00|n[01-02]
7|größe|COMPLETED|2026-03-01T11:00:00|2026-03-02T07:00:00|n[02-03]
8|\"a b|CANCELLED by 1000|2026-03-01T11:00:00|2026-03-01T21:00:00|n04
1234567_123|sweep|FAILED|2026-03-02T00:00:00|2026-03-02T05:00:00|n04
1234567_123.0|sweep|FAILED|2026-03-02T00:00:00|2026-03-02T05:00:00|n04
9|late|RUNNING|2026-03-02T06:00:00|Unknown|n04
10|next|PENDING|Unknown|Unknown|None assigned
11|gone|CANCELLED by 1000|None|2026-03-02T05:00:00|None assigned
";
const EVENTS: &str = "Cluster|NodeName|TimeStart|TimeEnd|State|Reason|Cluster Nodes
c||2025-01-01T00:00:00|Unknown||Cluster Registered TRES|n[1-4]
c|n1|2026-03-01T01:00:00|2026-03-01T02:00:00|DOWN*|Not responding|
c|n1|2026-03-01T02:00:00|2026-03-01T03:00:00|DOWN|Node unexpectedly rebooted|
c|n2|2026-03-01T04:00:00|2026-03-01T05:00:00|DRAIN|Kill task failed|
c|n3|2026-03-01T04:00:00|2026-03-01T05:00:00|DOWN|Scheduled maintenance|
c|n3|2026-03-01T05:00:00|2026-03-01T06:00:00|DOWN*|Not responding|
c|n4|2026-03-01T06:00:00|2026-03-01T07:00:00|IDLE~|Powered down|
c|n4|2026-03-01T08:00:00|2026-03-01T09:00:00|DOWN~|ResumeTimeout reached|
c|n2|2026-03-01T11:00:00|2026-03-01T12:00:00|FAIL|power supply|
c|n1|2026-03-01T21:00:00|Unknown|DOWN|unplanned reboot|
";
const LIST: &str = "time,node\n2026-03-13 01:00:00,n1\n2026-03-13 11:00:00,n2\n2026-03-13 21:00:00,n1\n";

fn read(text: &str) -> History {
    History::read(text.as_bytes()).unwrap_or_else(|error| panic!("{error:#}\n{text}"))
}

fn hours(history: &History, nodes: Option<u32>) -> f64 {
    (history.law(nodes).unwrap().mtbf().as_secs_f64() / 36.0).round() / 100.0
}

/// As Slurm prints it without `-P`.
fn fixed(text: &str, widths: &[usize]) -> String {
    let cell = |(cell, &width): (&str, &usize)| match width.checked_sub(cell.len()) {
        Some(room) => format!("{}{cell} ", " ".repeat(room)),
        None => format!("{}+ ", &cell[..width - 1]),
    };
    let mut lines: Vec<String> = text.lines().map(|line| line.split('|').zip(widths).map(cell).collect()).collect();
    lines.insert(1, widths.iter().map(|width| "-".repeat(*width) + " ").collect());
    lines.join("\n")
}

#[test]
fn jobs_give_exposure_and_only_node_failures_count() {
    let history = read(JOBS);
    assert_eq!([Some(1), Some(2), None].map(|nodes| hours(&history, nodes)), [76.0, 38.0, 19.0]);
    assert_eq!(history.most_reliable(None).unwrap(), ["n03", "n04", "n02", "n01"]);
    assert_eq!(history.most_reliable(Some(1)).unwrap(), ["n03"]);
    assert!(history.most_reliable(Some(5)).unwrap_err().to_string().contains("4 nodes"));
    assert!(history.unreliable().is_empty());
}

#[test]
fn elapsed_times_and_counts_of_nodes_are_enough() {
    let history = read("JobID|State|Elapsed|NNodes\n1|NODE_FAIL|1-00:00:00|2\n2|TIMEOUT|30:00|4\n");
    assert_eq!(hours(&history, Some(1)), 50.0);
}

#[test]
fn a_list_of_failed_jobs_alone_gives_the_times_of_failures() {
    let jobs = "JobID|State|Start|End|NodeList\n1|NODE_FAIL|2026-03-01T00:00|2026-03-01T01:00|a\n\
        2|NODE_FAIL|2026-03-01T08:00|2026-03-01T09:00|b\n";
    assert_eq!(hours(&read(jobs), None), 8.0);
}

#[test]
fn events_count_once_and_only_when_unplanned() {
    let history = read(EVENTS);
    assert_eq!([None, Some(1), Some(8)].map(|nodes| hours(&history, nodes)), [10.0, 40.0, 5.0]);
    assert_eq!(history.most_reliable(None).unwrap(), ["n3", "n4", "n2", "n1"]);
}

#[test]
fn slurms_three_forms_read_alike() {
    for (text, widths) in [(JOBS, &[12, 10, 10, 19, 19, 15][..]), (EVENTS, &[10, 15, 19, 19, 6, 30, 20])] {
        let fixed = fixed(text, widths);
        for form in [&text.replace('\n', "|\n"), &fixed, fixed.trim_start(), &format!("{fixed}\n{fixed}")] {
            assert_eq!(read(form), read(text), "{form}");
        }
    }
}

#[test]
fn the_way_a_file_is_saved_changes_nothing() {
    for text in [JOBS, EVENTS, LIST] {
        let (header, rows) = text.split_once('\n').unwrap();
        for form in [
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
            format!("[me@login1 ~]$ sacct -P -o JobID,Start,End\n{text}[me@login1 ~]$ \n"),
            format!("(base) me@login1:~/run$ cat failures\n\n# since March\n{}", text.replace('\n', "\n\n")),
            format!("Node failures, March 2026\n{text}{text}"),
            format!("{header}\n{}", rows.lines().rev().collect::<Vec<_>>().join("\n")),
        ] {
            assert_eq!(read(&form), read(text), "{form}");
        }
        let wide: Vec<_> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(History::read(&wide).unwrap(), read(text));
    }
}

#[test]
fn a_plain_list_may_take_many_forms() {
    let rows = LIST.split_once('\n').unwrap().1;
    for form in [
        rows.to_owned(),
        rows.replace(',', " "),
        rows.replace(' ', ","),
        rows.replace('\n', ",fan\n"),
        LIST.replace(',', "\t"),
        LIST.replace(',', "  "),
        format!("sep=;\nZeit;Knoten\n{}", rows.replace(',', ";").replace("2026-03-13", "13.03.2026")),
        format!("Date,Time (UTC),Host Name\n{}", rows.replace(' ', ",")),
        format!("Occurred,Failed hosts,note\n{}", rows.replace('\n', ",\"two,\nlines\"\n")),
        LIST.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\", \""))).collect(),
        "n1,1773363600\nn2,2026-03-13T12:00:00+01:00\nn1,1773435600000".into(),
    ] {
        assert_eq!(read(&form), read(LIST), "{form}");
    }
    for form in [
        "time\n3/13/26 1:00 AM\n3/13/26 11:00 AM",
        "1773363600\n1773399600",
        "\"Mar 13, 2026 1:00\"\n\"Mar 13, 2026 11:00\"",
    ] {
        assert_eq!(hours(&read(form), Some(16)), 10.0, "{form}");
    }
}

#[test]
fn nodes_that_fail_together_end_a_job_once() {
    let history = read("time,node\n2026-03-13T01:00,\"n[1-3,4]\"\n2026-03-13T11:00,n[1-2]\n2026-03-13T11:00:02,n[3-4]");
    assert_eq!([None, Some(2)].map(|nodes| hours(&history, nodes)), [10.0, 10.67]);
}

#[test]
fn bursts_are_weibull_and_less_so_for_a_few_nodes() {
    let times = (0..60).map(|count| 1_773_363_600 + count / 4 * 400_000 + count % 4 * 900);
    let history =
        read(&times.zip((1..=20).cycle()).map(|(time, node)| format!("{time},n{node}\n")).collect::<String>());
    let [all, few] = [None, Some(2)].map(|nodes| history.law(nodes).unwrap().shape());
    assert!(all < 0.5 && all < few && few < 1.0, "{all}, {few}");
}

#[test]
fn a_bad_node_is_told_from_those_that_ran_beside_it() {
    let job = |id: usize| {
        let (state, first) = if id.is_multiple_of(5) { ("NODE_FAIL", 9) } else { ("COMPLETED", id % 3 + 4) };
        format!("{id}|{state}|10:00:00|n[{},{first}]\n", id % 2)
    };
    let history = read(&format!("JobID|State|Elapsed|NodeList\n{}", (0..40).map(job).collect::<String>()));
    assert_eq!(history.unreliable(), ["n9"]);
}

#[test]
fn a_file_that_cannot_be_read_names_its_cause_and_line() {
    let vast: String = (0..99).map(|count| format!("17733636{count:02},n[1-199999]\n")).collect();
    for (text, cause) in [
        ("# nothing\n", "it is empty"),
        ("PK\x03\x04\0\0", "not text"),
        (&fixed(JOBS, &[12, 10, 10, 19, 19, 6]), "line 3: the node list n[01-+ is cut short"),
        (&fixed(JOBS, &[12, 10, 10, 12, 19, 15]), "line 3: `2026-03-01T+` is not a date"),
        (JOBS.split_once('\n').unwrap().1, "line 1: without a header"),
        (EVENTS.split_once('\n').unwrap().1, "line 1: without a header"),
        (&JOBS.replace("late", "la|te"), "line 9: it has more fields"),
        (&JOBS.replace("State", "Account"), "line 1: without a State column"),
        ("JobID|JobName|State|ExitCode\n1|a|NODE_FAIL|0:0", "line 1: nothing shows how long"),
        ("time,node\n\n03/04/2026,n1\n05/04/2026,n2", "line 3: `03/04/2026` could have"),
        ("2026-02-30,n1\n2026-03-04,n2", "line 1: `2026-02-30` is not a date"),
        ("time,node,note\n2026-03-04,n1,\"fan\n2026-03-05,n2,disk", "line 2: a quote"),
        ("time,node\n,n1", "line 2: it has no time"),
        ("time,node\n2026-03-04,n[1-999999999]", "line 2: `n[1-999999999]` names more than"),
        (&vast, "line 51: the node lists hold more than"),
        (&"\n".repeat(History::MOST_BYTES + 1), "larger than 64 MiB"),
    ] {
        let error = History::read(text.as_bytes()).expect_err(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn too_few_failures_give_no_law() {
    for text in [&JOBS.replace("NODE_FAIL", "TIMEOUT"), "time\n2026-03-04", "time,node"] {
        assert!(read(text).law(None).unwrap_err().to_string().contains("give --mtbf"));
    }
}
