//! Everything that can go wrong between the hub and the disk.

use std::fs;

use onecopy_testkit::hub::{Hub, MODEL, REPO, Reply, assert_whole, from, sha256};

use crate::user::{fails, user};

#[test]
fn a_connection_that_keeps_breaking_is_resumed() {
    let hub = Hub::with_model();
    hub.tamper(|request, reply| reply.cut_at = request.storage.then_some(20_000));
    assert_whole(&user(&hub).pull(REPO).unwrap());
    assert_eq!(hub.ranges(), [String::new(), from(20_000), from(40_000), from(60_000), from(80_000), from(100_000)]);
}

#[test]
fn a_header_is_resumed_too() {
    let hub = Hub::with_model();
    hub.tamper(|request, reply| reply.cut_at = request.storage.then_some(25_000));
    assert_eq!(user(&hub).size(REPO).1, MODEL.len());
    assert_eq!(hub.ranges(), [0, 25_000, 50_000, 75_000, 100_000].map(from));
}

#[test]
fn a_huge_file_is_asked_for_in_parts() {
    let hub = Hub::with_model();
    hub.tamper(|request, reply| match request.storage {
        true => *reply = Reply::new(400, &[], ""),
        false => {
            reply.body = String::from_utf8_lossy(&reply.body).replace(&MODEL.len().to_string(), "60000000000").into();
        }
    });
    fails(user(&hub).pull(REPO), "answers 400");
    assert_eq!(hub.ranges(), ["bytes=0-16777215"]);
}

#[test]
fn one_part_follows_another_with_no_complaint() {
    let (hub, mut sent) = (Hub::with_model(), 0);
    hub.tamper(move |request, reply| {
        if request.storage {
            let part = sent..MODEL.len().min(sent + 40_000);
            let range = format!("bytes {sent}-{}/{}", part.end - 1, MODEL.len());
            (sent, *reply) = (part.end, Reply::new(206, &[("Content-Range", &range)], &MODEL[part]));
        }
    });
    let user = user(&hub);
    assert_whole(&user.pull(REPO).unwrap());
    assert!(user.notices.borrow().is_empty());
    assert_eq!(hub.ranges(), [String::new(), from(40_000), from(80_000)]);
}

#[test]
fn a_stalled_server_times_out() {
    let hub = Hub::with_model();
    hub.tamper_once(|reply| (reply.cut_at, reply.stall) = (Some(500), true));
    let user = user(&hub).set("HF_HUB_DOWNLOAD_TIMEOUT", "1").set("HF_HUB_ETAG_TIMEOUT", "86400");
    assert_whole(&user.pull(REPO).unwrap());
    assert!(user.notices.borrow()[0].contains("timed out"));
}

#[test]
fn deleting_a_damaged_model_gets_a_sound_one() {
    let hub = Hub::with_model();
    let path = user(&hub).pull(REPO).unwrap();
    fs::write(&path, vec![0; MODEL.len()]).unwrap();
    fs::remove_file(&path).unwrap();
    assert_whole(&user(&hub).pull(REPO).unwrap());
}

#[test]
fn wrong_bytes_never_become_a_model() {
    let hub = Hub::with_model();
    hub.tamper_once(|reply| reply.body[50_000] ^= 1);
    fails(user(&hub).pull(REPO), "does not have the hash");
    hub.tamper_once(|reply| reply.body.push(0));
    fails(user(&hub).pull(REPO), "does not have the size");
    assert!(hub.stored(".gguf").is_empty() && hub.stored(".incomplete").is_empty());

    hub.tamper(|request, reply| {
        if request.storage {
            *reply = Reply::new(200, &[], &MODEL[..1000]);
        }
    });
    fails(user(&hub).pull(REPO), "only 1000 of");
    assert!(hub.stored(".gguf").is_empty());
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    for (variable, expected) in [("", "Bearer from_file"), ("from_variable", "Bearer from_variable")] {
        let hub = Hub::with_model();
        fs::write(hub.home.path().join("token"), "from_file\n").unwrap();
        user(&hub).set("HF_TOKEN", variable).pull(REPO).unwrap();
        let requests = hub.requests();
        assert!(requests.iter().any(|request| request.storage));
        for request in requests {
            assert_eq!(request.header("authorization"), (!request.storage).then_some(expected));
        }
    }
    fails(user(&Hub::with_model()).set("HF_TOKEN", "a\r\nb: c").pull(REPO), "check HF_TOKEN");
}

#[test]
fn the_token_does_not_follow_a_page_to_another_server() {
    let (hub, mirror) = (Hub::with_model(), Hub::with_model());
    let next = format!("<{}/api/models/{REPO}/tree/main?recursive=true>; rel=\"next\"", mirror.url);
    hub.tamper(move |request, reply| {
        if request.target.contains("/tree/") {
            *reply = Reply::new(200, &[("Link", &next)], "[]");
        }
    });
    assert_whole(&user(&hub).set("HUGGING_FACE_HUB_TOKEN", "older").pull(REPO).unwrap());
    assert_eq!(hub.requests()[0].header("authorization"), Some("Bearer older"));
    assert_eq!(Vec::from_iter(mirror.requests().iter().map(|request| request.header("authorization"))), [None]);
}

#[test]
fn a_token_is_read_as_windows_saves_it_and_from_a_profile() {
    let utf16 = Vec::from_iter("\u{feff}hf_a\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    for (saved, profile, expected) in
        [("\u{feff}hf_a\r\n".into(), "", "hf_a"), (utf16, "", "hf_a"), (vec![], "work", "hf_b")]
    {
        let hub = Hub::with_model();
        hub.write("token", saved);
        hub.write(
            "stored_tokens",
            "[oauth-idle]\n\n[work]\nhf_token = hf_c\n\n[oauth-work]\nrefresh_token = r\nhf_token = hf_b\n",
        );
        fails(user(&hub).set("HF_TOKEN", "hf_d").set("HF_PROFILE", "idle").pull(REPO), "has no profile \"idle\"");
        user(&hub).set("HF_PROFILE", profile).pull(REPO).unwrap();
        assert_eq!(hub.requests()[0].header("authorization"), Some(&*format!("Bearer {expected}")));
    }
}

#[test]
fn symbolic_links_can_be_avoided() {
    let hub = Hub::with_model();
    let user = user(&hub).set("HF_HUB_DISABLE_SYMLINKS", "true");
    assert!(fs::symlink_metadata(user.pull(REPO).unwrap()).unwrap().is_file());
    assert!(user.remove(REPO).unwrap() == MODEL.len() as u64 && hub.left().is_empty());
}

#[test]
fn the_token_can_be_withheld() {
    let hub = Hub::with_model();
    hub.tamper(|_, reply| *reply = Reply::new(401, &[], ""));
    fails(
        user(&hub).set("HF_TOKEN", "secret").set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").pull(REPO),
        "unset HF_HUB_DISABLE_IMPLICIT_TOKEN",
    );
    assert_eq!(hub.requests()[0].header("authorization"), None);
}

#[test]
fn refusals_say_what_to_do() {
    let hub = Hub::with_model();
    let (gated, invalid) = (("X-Error-Code", "GatedRepo"), ("X-Error-Message", "Invalid credentials in Authorization"));
    for (status, header, token, expected) in [
        (401, None, "", "check the name, or set HF_TOKEN if it is private"),
        (404, None, "secret", "acme/tiny was not found"),
        (401, Some(gated), "", "is gated; accept its terms at http://127.0.0.1"),
        (403, Some(gated), "secret", "your token has no access"),
        (401, Some(invalid), "secret", "rejects your token"),
        (403, None, "secret", "check that HF_TOKEN may read it"),
        (429, Some(("RateLimit", "\"api\";r=0;t=240")), "", "wait 240 seconds"),
        (429, Some(("Retry-After", "90")), "", "wait 90 seconds"),
        (302, Some(("Location", "/again")), "", "redirects more than 10 times"),
        (302, Some(("Location", "file:///nowhere")), "", "not a web address"),
        (200, None, "", "the answer is not the hub's"),
        (503, None, "", "answers 503 Service Unavailable; check the connection"),
    ] {
        hub.tamper(move |_, reply| *reply = Reply::new(status, header.as_slice(), "<html>"));
        fails(user(&hub).set("HF_TOKEN", token).pull(REPO), expected);
    }
    let limits = [("Retry-After", "Fri, 31 Dec 1999 23:59:59 GMT"), ("RateLimit", "\"resolvers\";r=0;t=200")];
    hub.tamper(move |_, reply| *reply = Reply::new(429, &limits, ""));
    fails(user(&hub).pull(REPO), "HF_TOKEN raises the limit); wait 200 seconds");
    fails(user(&hub).set("HF_TOKEN", "secret").pull(REPO), "is limiting requests; wait 200 seconds");
}

#[test]
fn a_gated_repository_that_lists_its_files_is_still_called_gated() {
    let hub = Hub::with_model();
    let hash = sha256(&MODEL);
    hub.tamper(move |request, reply| match request.target.starts_with("/api") {
        true => reply.body = String::from_utf8_lossy(&reply.body).replace(&hash, &"*".repeat(64)).into(),
        false => *reply = Reply::new(401, &[("X-Error-Code", "GatedRepo")], ""),
    });
    fails(user(&hub).pull(REPO), "is gated");
}

#[test]
fn a_short_rate_limit_is_waited_out() {
    let hub = Hub::with_model();
    hub.tamper_once(|reply| *reply = Reply::new(429, &[("Retry-After", "1")], ""));
    assert_whole(&user(&hub).pull(REPO).unwrap());
    assert_eq!(hub.ranges().len(), 2);
}

#[test]
fn proxies_are_used_unless_excepted() {
    for (variable, no_proxy, is_used) in [
        ("http_proxy", "", true),
        ("ALL_PROXY", "", true),
        ("HTTPS_PROXY", "", false),
        ("HTTP_PROXY", "a, 127.0.0.1", false),
        ("HTTP_PROXY", "localhost 127.0.0.0/8", false),
    ] {
        let (hub, proxy) = (Hub::with_model(), Hub::with_model());
        assert_whole(&user(&hub).set(variable, &proxy.url).set("NO_PROXY", no_proxy).pull(REPO).unwrap());
        assert_eq!((hub.requests().is_empty(), proxy.requests().is_empty()), (is_used, !is_used), "{variable}");
    }
    let hub = Hub::with_model();
    fails(user(&hub).set("HTTP_PROXY", "not a proxy").pull(REPO), "HTTP_PROXY is not a proxy address");
    assert!(hub.requests().is_empty());
}

#[test]
fn a_mirrors_password_goes_to_the_mirror_and_nowhere_else() {
    let hub = Hub::with_model();
    let address = hub.url.replace("://", "://Aladdin:open%20sesame@");
    let user = user(&hub).set("HF_ENDPOINT", &address).set("ONECOPY_REGISTRY", &address).set("HF_TOKEN", "hf_other");
    let basic = "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==";
    for (status, code, said) in
        [(403, "", "open sesame is wrong"), (401, "GatedRepo", ""), (404, "", basic), (400, "", basic)]
    {
        hub.tamper(move |_, reply| {
            *reply = Reply::new(status, &[("X-Error-Code", code), ("X-Error-Message", said)], "")
        });
        for error in [REPO, "tiny"].map(|name| user.pull(name).unwrap_err()) {
            let told = format!("{error} {:?}", user.notices);
            assert!(!["sesame", "Aladdin", "QWxh"].iter().any(|part| told.contains(part)), "{told}");
        }
    }
    hub.behave();
    user.pull(REPO).unwrap();
    for request in hub.requests() {
        assert_eq!(request.header("authorization"), (!request.storage).then_some(basic), "{}", request.target);
    }
}
