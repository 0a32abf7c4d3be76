"""`gunicorn server:app`, and `python server.py ...` for `llm-server ...`."""

if __name__ == "__main__":
    from llm_server.cli.main import main

    main()
else:
    from llm_server.web.app import create_app

    app = create_app()
