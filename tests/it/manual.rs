//! The manual: its commands run, its links lead somewhere, and its generated pages match the code.

mod generated;
mod links;
mod page;
mod reader;

use reader::Reader;

use crate::support::*;

/// Follows every page of a folder of `docs` that has commands.
fn follow_each_page_of(folder: &str) {
    let pages = page::all().into_iter().filter(|page| page.name.starts_with(&format!("docs/{folder}/")));
    let with_commands: Vec<_> = pages.filter(|page| page.blocks().iter().any(|it| it.language == "console")).collect();
    assert!(!with_commands.is_empty());
    with_commands.iter().for_each(|page| _ = Reader::follow(page));
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs uv, curl and the network; run with `cargo test-system`"]
    fn the_readme_runs_as_written() {
        Reader::follow(&page::read("README.md"));
    }

    #[test]
    #[ignore = "needs curl and the network; run with `cargo test-system`"]
    fn the_tutorial_runs_as_written_and_refunds_once() {
        let reader = Reader::follow(&page::read("docs/tutorial.md"));
        let records = reader.gateway().audit("skill=orders:refund&executed=true");
        has!(records, [{"status": "success", "on_behalf_of": "ann", "approval": {"decided_by": "local"}}]);
    }

    #[test]
    #[ignore = "needs uv, curl, jq and the network; run with `cargo test-system`"]
    fn the_guides_run_as_written() {
        follow_each_page_of("guides");
    }

    #[test]
    #[ignore = "needs curl, jq and the network; run with `cargo test-system`"]
    fn the_concepts_run_as_written() {
        follow_each_page_of("concepts");
    }
}

mod browser {
    use super::*;

    #[test]
    #[ignore = "needs Chromium and the network; run with `cargo test-browser`"]
    fn the_console_shows_what_the_tutorial_says() {
        let reader = Reader::follow(&page::read("docs/tutorial.md"));
        let mut browse = std::process::Command::new(programs::python_with_clients());
        browse.arg(format!("{ROOT}/tests/console/tutorial.py")).arg(programs::chromium());
        // The tutorial's gateway has no keys.
        browse.args([&reader.gateway().url, "", ""]).env("PYTHONDONTWRITEBYTECODE", "1");
        says!(programs::run(browse.env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1")), "done");
    }
}
