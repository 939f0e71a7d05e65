//! The gateway's environment variables.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use crate::support::*;

/// What `serve` says as it refuses to start. Its address is taken, so it ends even if it accepts the variables.
fn refusal(site: &Site) -> String {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let said = site.cli(&["serve", "--listen", &taken.local_addr().unwrap().to_string()]).unwrap_err();
    assert!(!site.path(".skillgate").exists(), "it made a state directory, and said: {said}");
    said
}

#[test]
fn an_unknown_variable_stops_the_start_and_the_right_name_is_suggested() {
    for (name, meant) in [
        ("SKILLGATE_DATABSE_URL", "SKILLGATE_DATABASE_URL"),
        ("skillgate_database_url", "SKILLGATE_DATABASE_URL"),
        ("SKILLGATE_ADMINKEY", "SKILLGATE_ADMIN_KEY"),
        ("SKILLGATE_LIMITS__REQUEST_BODY", "SKILLGATE_LIMITS_REQUEST_BODY"),
        ("SKILLGATE_CONFIG_FILE", "SKILLGATE_CONFIG"),
        ("SKILLGATE_DATABASE_PORT", "not a setting"),
        ("SKILLGATE_ZEBRA", "not a setting"),
    ] {
        let said = refusal(Site::new().env(name, "hunter2"));
        says!(said, name, meant);
        assert!(!said.contains("hunter2"), "{said}");
    }
}

#[test]
fn every_command_that_reads_the_settings_refuses_an_unknown_variable() {
    let site = Site::new();
    site.echo("echo", "").env("SKILLGATE_DATABSE_URL", "sqlite:other.db");
    for words in [&["keys", "create", "bot", "--role", "agent"][..], &["keys", "list"], &["check"], &["eval"]] {
        says!(site.cli(words).unwrap_err(), "did you mean SKILLGATE_DATABASE_URL?");
    }
    assert!(!site.path(".skillgate").exists());
}

#[test]
fn an_empty_variable_stops_the_start_if_it_decides_where_data_goes_or_who_gets_in() {
    for name in ["DATABASE_URL", "STATE_DIR", "ADMIN_KEY", "FINGERPRINT_KEY", "OIDC", "CONFIG", "SANDBOX_MODE"] {
        for value in ["", " \n"] {
            let name = format!("SKILLGATE_{name}");
            says!(refusal(Site::new().env(&name, value)), format!("{name} is empty"));
        }
    }
    // Whoever empties this one means to turn traces off, and the file would keep them on.
    let site = Site::new();
    site.set(json!({"telemetry": {"otlp_endpoint": "http://127.0.0.1:1"}}));
    says!(refusal(site.env("SKILLGATE_TELEMETRY_OTLP_ENDPOINT", "")), "SKILLGATE_TELEMETRY_OTLP_ENDPOINT is empty");
}

#[test]
fn a_value_that_is_not_text_or_an_empty_flag_is_refused() {
    let site = Site::new();
    let mut command = site.command();
    let output =
        command.args(["keys", "list"]).env("SKILLGATE_DATABASE_URL", OsStr::from_bytes(b"sqlite:\xff")).output();
    says!(String::from_utf8_lossy(&output.unwrap().stderr), "SKILLGATE_DATABASE_URL is not UTF-8");
    for flag in ["--database-url", "--state-dir"] {
        site.cli(&["keys", "list", flag, ""]).unwrap_err();
    }
}

#[test]
fn the_variables_of_kubernetes_of_the_commands_and_of_secrets_are_fine() {
    let site = Site::new();
    for service in ["SKILLGATE", "SKILLGATE_POSTGRES", "SKILLGATE_DATABASE", "SKILLGATE_EU_2"] {
        for (name, value) in [
            ("SERVICE_HOST", "10.0.0.7"),
            ("SERVICE_PORT", "80"),
            ("SERVICE_PORT_HTTP_METRICS", "80"),
            ("PORT", "tcp://10.0.0.7:80"),
            ("PORT_80_TCP", "tcp://10.0.0.7:80"),
            ("PORT_80_TCP_PROTO", "tcp"),
            ("PORT_80_TCP_PORT", "80"),
            ("PORT_53_UDP_ADDR", "10.0.0.7"),
        ] {
            site.env(&format!("{service}_{name}"), value);
        }
    }
    site.env("SKILLGATE_URL", "http://127.0.0.1:1").env("SKILLGATE_KEY", "").env("SKILLGATE_MODEL", "m");
    site.env("SKILLGATE_LOG_LEVEL", "").env("SKILLGATE_TELEMETRY_OTLP_ENDPOINT", "").env("SKILL_DIR", "/");
    site.env("SKILLGATE_CRM_TOKEN", "t0ken-value");
    site.set(json!({"secrets": {"name": "TOKEN", "env": "SKILLGATE_CRM_TOKEN", "skills": "*"}}));
    let gateway = site.python("crm", "secrets: [TOKEN]", "return len(context.secrets['TOKEN'])").start();
    assert_eq!(gateway.run("crm").data(), 11);
}

#[test]
fn a_misspelt_address_does_not_send_a_call_to_another_gateway() {
    let site = Site::new();
    let gateway = site.python("refund", "", "effect()").start();
    let call = || site.cli(&["call", "refund", "--url", &gateway.url]);
    // These commands read no settings, so they cannot tell a secret's variable from an unknown one.
    site.env("SKILLGATE_CRM_TOKEN", "t");
    call().unwrap();
    site.env("SKILLGATE_ULR", &gateway.url);
    says!(call().unwrap_err(), "did you mean SKILLGATE_URL?");
    assert_eq!(site.effects().len(), 1);
}
