<?php
// No update check, no mail and no other call leaves a test.
add_filter('pre_http_request', fn() => new WP_Error('offline'));
add_filter('pre_wp_mail', '__return_true');
