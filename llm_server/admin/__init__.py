"""Operations that the command line and the admin API share."""
