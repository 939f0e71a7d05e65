//! Which revision serves, among edits, failures and restarts.

use super::*;

#[tokio::test(start_paused = true)]
async fn each_skill_of_a_source_has_its_own_status() {
    let mut replica = Replica::new();
    replica.write("trips", &[("1", "a", Good), ("2", "b", Invalid), ("3", "c", SlowToPrepare), ("4", "d", HeldByGate)]);
    replica.run_for(Duration::from_secs(1)).await;
    assert_eq!(replica.listing(), ["a@0 ready", "b unavailable", "c preparing", "d unavailable"]);
    assert_eq!([0, 1, 3].map(|it| replica.rules(it)), [vec![], vec!["invalid-value"], vec!["case-failed"]]);
    replica.settle().await;
    assert_eq!(replica.listing(), ["a@0 ready", "b unavailable", "c@0 ready", "d unavailable"]);
    assert_eq!(replica.recorded(), ["a@0", "c@0"]);
}

#[tokio::test(start_paused = true)]
async fn a_bad_edit_leaves_only_that_skill_on_its_last_good_revision() {
    for quality in [Invalid, NeedsNetwork, HeldByGate] {
        let mut replica = Replica::with("trips", &TWO_GOOD).await;
        replica.write("trips", &[("1", "book", Good), ("2", "cancel", quality)]);
        replica.settle().await;
        assert_eq!(replica.listing(), ["book@1 ready", "cancel@0 stale"], "{quality:?}");
        assert_eq!(replica.recorded(), ["book@1", "cancel@0"]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_old_revision_serves_while_the_new_one_is_prepared() {
    let mut replica = Replica::with("trips", &[("1", "book", Good)]).await;
    replica.write("trips", &[("1", "book", SlowToPrepare)]);
    replica.run_for(Duration::from_secs(1)).await;
    assert_eq!(replica.listing(), ["book@0 preparing"]);
    assert_eq!(replica.state.revisions_in_use().len(), 2);
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready"]);
    assert_eq!(replica.state.revisions_in_use().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_broken_manifest_leaves_every_skill_on_its_last_good_revision() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.break_manifest("trips");
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@0 stale", "cancel@0 stale"]);
    assert_eq!(replica.rules(1), ["invalid-yaml"]);
}

#[tokio::test(start_paused = true)]
async fn a_source_that_has_never_loaded_is_listed_under_its_own_name() {
    let mut replica = Replica::new();
    replica.break_manifest("trips");
    replica.settle().await;
    assert_eq!(replica.listing(), ["trips unavailable"]);
    replica.write("trips", &TWO_GOOD);
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready", "cancel@1 ready"]);
}

#[tokio::test(start_paused = true)]
async fn a_skill_that_its_source_stops_yielding_is_removed() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.write("trips", &TWO_GOOD[..1]);
    replica.settle().await;
    assert_eq!((replica.listing(), replica.recorded()), (vec!["book@1 ready".into()], vec!["book@1"]));
    replica.write("trips", &[]);
    replica.settle().await;
    assert!(replica.listing().is_empty() && replica.store.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_source_is_removed_only_after_it_has_been_missing_for_a_while() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    let files = std::mem::take(&mut replica.mount);
    replica.run_for(SETTLE * 2).await;
    assert_eq!(replica.listing(), ["book@0 ready", "cancel@0 ready"]);
    replica.mount = files;
    replica.settle().await;
    assert_eq!(*replica.stages.preparations.lock().unwrap(), ["book", "cancel"]);

    replica.mount.clear();
    replica.settle().await;
    assert!(replica.listing().is_empty() && replica.store.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_mount_removes_nothing_even_across_a_restart() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.mount_is_readable = false;
    for _ in 0..2 {
        replica.run_for(SETTLE * 10).await;
        assert_eq!(replica.listing(), ["book@0 stale", "cancel@0 stale"]);
        assert_eq!(replica.rules(0), ["mount-unreadable"]);
        replica.restart();
    }
    replica.settle().await;
    replica.mount_is_readable = true;
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@0 ready", "cancel@0 ready"]);
}

#[tokio::test(start_paused = true)]
async fn a_restart_restores_each_skill_from_its_own_last_good_revision() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.write("trips", &[("1", "book", Good), ("2", "cancel", Invalid)]);
    replica.settle().await;
    replica.break_manifest("trips");
    replica.restart();
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 stale", "cancel@0 stale"]);
}

#[tokio::test(start_paused = true)]
async fn skills_that_were_deleted_during_a_stop_do_not_come_back() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.write("weather", &[("1", "forecast", Good)]);
    replica.settle().await;
    replica.mount.remove("weather");
    replica.write("trips", &TWO_GOOD[..1]);
    replica.restart();
    replica.settle().await;
    assert_eq!((replica.listing(), replica.recorded()), (vec!["book@2 ready".into()], vec!["book@2"]));
}

#[tokio::test(start_paused = true)]
async fn a_transient_failure_is_retried_without_disturbing_the_other_skills() {
    let mut replica = Replica::with("trips", &[("1", "book", Good), ("2", "cancel", NeedsNetwork)]).await;
    replica.run_for(Duration::from_secs(2)).await;
    assert_eq!(replica.listing(), ["book@0 ready", "cancel unavailable"]);
    replica.stages.network_is_up.store(true, Ordering::Relaxed);
    replica.run_for(Duration::from_secs(10)).await;
    assert_eq!(replica.listing(), ["book@0 ready", "cancel@0 ready"]);
    assert_eq!(replica.stages.preparations.lock().unwrap().iter().filter(|name| *name == "book").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_retry_does_not_restart_the_preparation_of_another_skill() {
    let replica = Replica::with("trips", &[("1", "book", SlowToPrepare), ("2", "cancel", NeedsNetwork)]).await;
    assert_eq!(replica.listing(), ["book@0 ready", "cancel unavailable"]);
    assert_eq!(replica.stages.preparations.lock().unwrap()[..3], ["book", "cancel", "cancel"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_install_for_scripts_is_a_warning_and_is_tried_again() {
    let mut replica = Replica::with("guide", &[("1", "guide", HasScripts)]).await;
    replica.run_for(Duration::from_secs(2)).await;
    assert_eq!((replica.listing(), replica.rules(0)), (vec!["guide@0 ready".into()], vec!["install-failed"]));
    replica.stages.network_is_up.store(true, Ordering::Relaxed);
    replica.run_for(Duration::from_mins(1)).await;
    assert_eq!((replica.listing(), replica.rules(0)), (vec!["guide@0 ready".into()], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_skill_serves_only_while_its_secret_is_granted() {
    let mut replica = Replica::with("trips", &[("1", "book", Good), ("2", "cancel", NeedsSecret)]).await;
    for (is_withdrawn, expected) in [(true, "cancel unavailable"), (false, "cancel@0 ready")] {
        replica.stages.secret_is_withdrawn.store(is_withdrawn, Ordering::Relaxed);
        replica.run_for(Duration::from_secs(2)).await;
        assert_eq!(replica.listing(), ["book@0 ready", expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn files_that_keep_changing_are_reported_and_load_once_they_are_still() {
    let mut replica = Replica::new();
    for _ in 0..10 {
        replica.write("trips", &TWO_GOOD);
        replica.tick().await;
    }
    assert_eq!((replica.listing(), replica.rules(0)), (vec!["trips preparing".into()], vec!["unsettled"]));
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@9 ready", "cancel@9 ready"]);
}

#[tokio::test(start_paused = true)]
async fn a_name_stays_with_its_holder_and_only_the_skill_that_wants_it_fails() {
    let mut replica = Replica::with("z", &[("1", "book", Good)]).await;
    replica.write("a", &TWO_GOOD);
    for _ in 0..2 {
        replica.settle().await;
        assert_eq!(replica.listing(), ["book@0 ready", "book unavailable", "cancel@1 ready"]);
        assert_eq!([0, 1].map(|it| replica.rules(it)), [["duplicate-name"]; 2]);
        replica.restart();
    }
    replica.mount.remove("z");
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready", "cancel@1 ready"]);
}

#[tokio::test(start_paused = true)]
async fn of_newcomers_the_shallower_path_wins_however_slow_it_is() {
    let mut replica = Replica::new();
    replica.write("a/deep", &[("1", "book", Good)]);
    replica.write("z", &[("1", "book", SlowToPrepare)]);
    replica.run_for(Duration::from_secs(1)).await;
    assert_eq!(replica.listing(), ["book preparing"; 2]);
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready", "book unavailable"]);
}

#[tokio::test(start_paused = true)]
async fn a_skill_that_is_renamed_to_a_taken_name_keeps_its_old_revision() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.write("trips", &[("1", "book", Good), ("2", "book", Good)]);
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready", "cancel@0 stale"]);
    assert_eq!(replica.rules(1), ["duplicate-name"]);
}

#[tokio::test(start_paused = true)]
async fn two_skills_can_swap_names() {
    let mut replica = Replica::with("trips", &TWO_GOOD).await;
    replica.write("trips", &[("1", "cancel", Good), ("2", "book", Good)]);
    replica.settle().await;
    assert_eq!(replica.listing(), ["book@1 ready", "cancel@1 ready"]);
    assert_eq!(replica.recorded(), ["cancel@1", "book@1"]);
}

#[derive(Debug, Clone)]
enum Event {
    Write(&'static str, Vec<FakeSkill>),
    BreakManifest(&'static str),
    Delete(&'static str),
    ToggleMount,
    Restart,
}

fn event() -> impl Strategy<Value = Event> {
    let path = || select(vec!["a", "b", "c/d"]);
    let skill = (select(vec!["w", "x", "y", "z"]), select(vec![Good, Good, Good, Invalid, SlowToPrepare, HeldByGate]));
    let skills = vec(skill, 0..4).prop_map(|skills| {
        ["1", "2", "3"]
            .into_iter()
            .zip(skills)
            .map(|(member, (name, quality))| (member, name, quality))
            .collect::<Vec<_>>()
    });
    prop_oneof![
        6 => (path(), skills).prop_map(|(path, skills)| Event::Write(path, skills)),
        1 => path().prop_map(Event::BreakManifest),
        1 => path().prop_map(Event::Delete),
        1 => Just(Event::ToggleMount),
        1 => Just(Event::Restart),
    ]
}

/// Checks that a replica at rest lists what is on the mount, and that the store has what serves.
fn check_at_rest(replica: &Replica) {
    let (edits, listing) = (replica.stages.edits.lock().unwrap(), replica.listing());
    let mut unexplained: Vec<_> = replica.catalog.entries().iter().collect();
    for (path, edit) in &replica.mount {
        let path = format!("/skills/{path}");
        let Some(skills) = &edits[*edit] else {
            let entries: Vec<_> = unexplained.extract_if(.., |entry| entry.path == path).collect();
            assert!(!entries.is_empty() && entries.iter().all(|it| it.status != Status::Ready), "{listing:?}");
            continue;
        };
        for (member, name, quality) in skills {
            let is_it = |entry: &&CatalogEntry| entry.path == path && entry.member.as_deref() == Some(*member);
            let entry = unexplained.remove(unexplained.iter().position(is_it).expect("every skill is listed"));
            let errors: Vec<_> = entry.diagnostics.iter().filter(|it| it.is_error()).map(|it| &*it.rule).collect();
            if entry.status == Status::Ready {
                assert_eq!(entry.serving.as_ref().unwrap().revision, format!("{name}@{edit}"));
            } else if matches!(quality, Good | SlowToPrepare) {
                assert!(errors.contains(&"duplicate-name"), "a good skill is held back: {listing:?}");
            } else {
                assert!(!errors.is_empty(), "a skill fails without a reason: {listing:?}");
            }
        }
    }
    assert!(unexplained.is_empty(), "a removed skill is listed: {listing:?}");
    let recorded = replica.recorded();
    assert!(replica.catalog.serving().all(|skill| recorded.contains(&&*skill.revision)), "{listing:?} {recorded:?}");
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    /// `Replica::tick` also checks the invariants that must hold at every moment.
    #[test]
    fn after_any_events_the_catalog_comes_to_match_the_mount(events in vec((event(), 0..12u32), 1..12)) {
        let runtime = crate::testing::paused_runtime();
        runtime.block_on(async {
            let mut replica = Replica::new();
            for (event, ticks) in events {
                match event {
                    Event::Write(path, skills) => replica.write(path, &skills),
                    Event::BreakManifest(path) => replica.break_manifest(path),
                    Event::Delete(path) => _ = replica.mount.remove(path),
                    Event::ToggleMount => replica.mount_is_readable ^= true,
                    Event::Restart => replica.restart(),
                }
                replica.run_for(TICK * ticks).await;
            }
            replica.mount_is_readable = true;
            replica.settle().await;
            check_at_rest(&replica);
        });
    }
}
