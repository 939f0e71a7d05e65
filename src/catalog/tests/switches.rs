//! The switches, among edits and restarts in any order.

use super::*;
use crate::{
    store::switches::{Disablement, PinnedRevision, SetBy, Switches},
    trust::{Caller, Role},
};

#[derive(Debug, Clone)]
enum Step {
    Write(Quality),
    Delete,
    Restart,
    ToggleDisabled,
    /// Pins one of the revisions that have been recorded.
    Pin(prop::sample::Index),
    Unpin,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => select(vec![Good, Good, Invalid, SlowToPrepare]).prop_map(Step::Write),
        2 => any::<prop::sample::Index>().prop_map(Step::Pin),
        3 => select(vec![Step::Delete, Step::Restart, Step::ToggleDisabled, Step::Unpin]),
    ]
}

fn served(replica: &Replica, caller: &str) -> Option<String> {
    let catalog = replica.catalog.clone().for_caller(&Caller::new(caller, "default", [Role::Agent], None));
    Some(catalog.find("book")?.serving.as_ref()?.revision.clone())
}

async fn run(steps: Vec<(Step, u32)>) {
    // The second replica has the same mount and no switches, so it shows what the newest revision is.
    let first = [("1", "book", Good)];
    let (mut replica, mut plain) = (Replica::with("trips", &first).await, Replica::with("trips", &first).await);
    let (mut switches, mut kept) = (Switches::default(), Vec::new());
    let set = || SetBy { by: "admin".into(), reason: None, at: chrono::DateTime::default() };
    for (step, ticks) in steps {
        kept.extend(replica.store.values().map(LastGood::kept));
        let mut on_both = |change: &dyn Fn(&mut Replica)| [&mut replica, &mut plain].into_iter().for_each(change);
        match &step {
            Step::Write(quality) => on_both(&|it| it.write("trips", &[("1", "book", *quality)])),
            Step::Delete => on_both(&|it| it.mount.clear()),
            Step::Restart => on_both(&Replica::restart),
            Step::ToggleDisabled if switches.disabled.pop().is_some() => {}
            Step::ToggleDisabled => switches.disabled.push(Disablement { name: "book".into(), set: set() }),
            Step::Pin(at) => {
                let (kept, except) = (at.get(&kept).clone(), vec!["canary".into()]);
                switches.pinned = vec![PinnedRevision { kept, except, set: set() }];
            }
            Step::Unpin => switches.pinned.clear(),
        }
        replica.state.apply_switches(&switches, !matches!(step, Step::Restart));
        for tick in 0..ticks {
            tokio::join!(replica.tick(), plain.tick());
            let (everyones, canarys) = (served(&replica, "other"), served(&replica, "canary"));
            if !switches.disabled.is_empty() {
                assert_eq!((everyones, canarys), (None, None));
                continue;
            }
            assert_eq!(canarys, served(&plain, "canary"));
            match switches.pinned.first() {
                None => assert_eq!(everyones, canarys),
                Some(pin) if tick >= 2 => assert_eq!(everyones.as_ref(), Some(&pin.kept.revision)),
                Some(_) => {}
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn a_caller_gets_nothing_the_pinned_revision_or_the_newest_as_the_switches_say(steps in vec((step(), 1..12u32), 1..12)) {
        crate::testing::paused_runtime().block_on(run(steps));
    }
}
