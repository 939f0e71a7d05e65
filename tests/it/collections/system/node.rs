//! The exports of a Node module, and TypeScript with no build step.

use super::*;

const TOOLS: &str = r#"
    import { z } from "zod";
    import { Stay, total } from "./prices";

    export const quote = {
      description: "Prices a stay.",
      parameters: z.object({
        nights: z.number().int().min(1).default(2).describe("How long"),
        code: z.string().trim().regex(/^[a-z]+$/i).refine((code) => code !== "void", "the code is void").transform((code) => code.length),
        id: z.string().default(() => String(Math.random())),
      }),
      output: z.object({ success: z.boolean(), total: z.number(), id: z.string(), rooms: z.number().default(1) }),
      async execute({ nights, code, id }: Stay & { code: number; id: string }) {
        return { success: false, total: total({ nights }) + code, id, password: "x" };
      },
    };
    export const broken = { description: "Takes a word.", parameters: { type: "string" }, run() {} };
    export const pay = { output: z.object({ id: z.string() }), description: "Pays.", run: () => ({ success: false, error: "Declined." }) };
"#;

#[test]
#[ignore = "needs Node and npm; run with `cargo test-system`"]
fn typescript_exports_with_zod_serve_with_no_build_step() {
    programs::require("npm");
    let site = Site::new();
    for major in [3, 4] {
        let version = if major == 3 { "3.23.8" } else { "^4" };
        site.file(&format!("v{major}/package.json"), &json!({"dependencies": {"zod": version}}).to_string());
        let prices = "export interface Stay { nights: number }\nenum Rate { Night = 100 }\n\
                      export const total = (stay: Stay): number => stay.nights * Rate.Night;";
        site.file(&format!("v{major}/prices.ts"), prices).file(&format!("v{major}/tools.ts"), TOOLS);
        site.file(&format!("v{major}/skill.yaml"), &format!("from: {{node: tools.ts}}\n{READS}"));
    }
    let gateway = site.start();
    for name in ["v3", "v4"] {
        let quote = |arguments| gateway.call(&format!("{name}:quote"), arguments);
        has!(gateway.skill(&format!("{name}:quote")), {"diagnostics": [], "parameters": {
            "required": ["code"],
            "properties": {"nights": {"type": "integer", "minimum": 1, "default": 2, "description": "How long"}},
        }});
        let [first, second] = [(); 2].map(|()| quote(json!({"code": " ABC "})).data());
        has!(first, {"success": false, "total": 203, "rooms": 1, "password": null});
        says!(gateway.run(&format!("{name}:pay")).fails(200, "skill_error"), "Declined.");
        assert_ne!(first["id"], second["id"]);
        says!(quote(json!({"code": "void"})).fails(422, "invalid_arguments"), "`code`: the code is void");
        says!(quote(json!({"code": "a", "rooms": 2})).fails(422, "invalid_arguments"), "rooms");
        has!(gateway.skill(&format!("{name}:broken")), {"status": "unavailable", "diagnostics": [{"file": "tools.ts", "line": 16}]});
    }
}

#[test]
#[ignore = "needs Node; run with `cargo test-system`"]
fn exports_with_json_schema_share_a_worker_in_either_module_system() {
    programs::require("node");
    let site = Site::new();
    let members = r#"
        let count = 0;
        function add({ by }) { return (count += by); }
        add.description = "Adds.";
        add.parameters = { type: "object", properties: { by: { type: "integer" } }, required: ["by"] };
        const get = { description: "Reads.", async run(_, context) { return [count, context.caller]; } };
        const bare = () => "described by the manifest";
        function helper(a, b) {}
        const client = { run() {} };
    "#;
    let keys = "expose: {\"*\": {}, get: {readonly: true}, bare: {description: Says so.}}";
    for (name, export) in [("cjs", "module.exports ="), ("mjs", "export")] {
        site.file(
            &format!("{name}/tools.{name}"),
            &format!("{members}    {export} {{ add, get, bare, helper, client }};"),
        );
        site.file(&format!("{name}/skill.yaml"), &format!("from: {{node: tools.{name}}}\n{keys}"));
    }
    let gateway = site.start();
    assert_eq!(statuses(&gateway).len(), 8);
    for name in ["cjs", "mjs"] {
        assert_eq!(gateway.call(&format!("{name}:add"), json!({"by": "3"})).data(), json!(3));
        assert_eq!(gateway.run(&format!("{name}:get")).data(), json!([3, "local"]));
        assert_eq!(gateway.run(&format!("{name}:bare")).data(), json!("described by the manifest"));
        has!(gateway.skill(&format!("{name}:helper"))["diagnostics"], [{"rule": "undescribable", "line": 7}]);
    }
}

#[test]
#[ignore = "needs Node and npm; run with `cargo test-system`"]
fn typescript_runs_as_a_skill_and_as_a_script() {
    programs::require("npm");
    let site = Site::new();
    site.manifest("typed", "readonly: true\ncalls_per_worker: 4\npermissions: {network: false}");
    site.file("typed/run.ts", "export function run({ n }: { n: number }): number {\n  if (n < 0) throw new Error(\"negative\");\n  return n * 2;\n}");
    site.manifest("broken", "").file("broken/run.ts", "\nexport function run() {}\nconst = 1;");
    site.file("scanner/SKILL.md", "---\nname: scanner\ndescription: Scans.\n---\nRun scripts/scan.ts.");
    site.file("scanner/scripts/types.d.ts", "")
        .file("scanner/scripts/lib.ts", "export const count = (it: string[]) => it.length;");
    let scan =
        "import { count } from \"./lib.js\";\nif (import.meta.main) console.log(await count(process.argv.slice(2)));";
    let gateway = site.file("scanner/scripts/scan.ts", scan).start();

    assert_eq!(gateway.call("typed", json!({"n": 2})).data(), json!(4));
    says!(gateway.record(&gateway.call("typed", json!({"n": -1})))["logs"], "run.ts:2");
    has!(gateway.skill("broken")["diagnostics"], [{"file": "run.ts", "line": 2}]);
    has!(gateway.run("scanner").data(), {"scripts": ["scripts/lib.ts", "scripts/scan.ts"]});
    let script = json!({"skill": "scanner", "script": "scripts/scan.ts", "args": ["a", "b"]});
    has!(gateway.call("skillgate_run_script", script).data(), {"exit_code": 0, "stdout": "2\n"});
}
