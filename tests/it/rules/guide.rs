//! The refund guide, run as it is written.

use std::process::Command;

use crate::support::*;

#[test]
fn each_command_of_the_guide_prints_what_the_page_shows() {
    let page = fs::read_to_string(format!("{ROOT}/docs/guides/make-a-write-safe.md")).unwrap();
    let blocks = |language: &str| {
        let fence = format!("```{language}\n");
        Vec::from_iter(page.split(&fence).skip(1).map(|rest| rest.split("```").next().unwrap()))
    };
    let site = Site::new();
    site.write("examples/refunds/skillgate.yaml", "").copy("examples/refunds", "examples/refunds");
    let files = ["skillgate.yaml", "skills/refund/skill.yaml"];
    let files = files.map(|file| fs::read_to_string(site.path("examples/refunds").join(file)).unwrap()).concat();
    blocks("yaml").into_iter().for_each(|block| says!(files, block));

    let mut serve = site.command();
    serve.args(blocks("sh")[0].split_whitespace().skip(1)).env("SKILLGATE_LISTEN", "127.0.0.1:0");
    let gateway = Gateway::launch(&site, &mut serve).ready();
    let binaries = Path::new(env!("CARGO_BIN_EXE_skillgate")).parent().unwrap();
    let lines = Vec::from_iter(blocks("console").into_iter().flat_map(str::lines));
    assert!(lines.len() >= 20);
    for pair in lines.chunks(2) {
        let mut shell = Command::new("sh");
        shell.args(["-c", pair[0].strip_prefix("$ ").unwrap()]).current_dir(site.path(""));
        shell.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
        let output = shell.env("SKILLGATE_URL", &gateway.url).output().unwrap();
        says!(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()), pair[1]);
    }
}
