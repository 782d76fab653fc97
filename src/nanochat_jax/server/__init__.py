"""The HTTP server, which speaks OpenAI's API, and its chat page.

A request passes `middleware` and reaches a route in `app`, where `schemas` has checked its body.
`worker` gives it to the engine, on another thread, and `responses` sends the tokens back.
"""
